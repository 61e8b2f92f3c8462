/* A program that depends on allocations_dep has each malloc, calloc and realloc ask this first. */
#pragma once

#include <stdbool.h>

bool allocation_fails(void);
