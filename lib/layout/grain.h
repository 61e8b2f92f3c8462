/* The run lengths from which each transport goes direct. They are here, and not with the
 * transports, so that kvf_layout_explain() can tell with no link at hand. On one host, runs of any
 * length go direct if the receiver can map the sender's memory. */
#pragma once

#include "base/util.h"

#define RDMA_DIRECT_RUN (4 * KIB) /* contiguous on both sides at once */
#define TCP_DIRECT_RUN (4 * KIB)  /* contiguous on one side, which each judges for itself */
