/* Whether two elements of one pool share a byte. */
#pragma once

#include "layout/layout.h"

/* With `addresses`, one for each region, all regions lie in one space; with NULL, each in its own.
 * The work is bounded: strides too tangled to judge within it are refused as such. */
int overlap_check(const kvf_layout *layout, const uint64_t *addresses, struct reason *reason);
