/* Copies as an engine makes them without kvferry: one cudaMemcpyAsync() for each run. */
#pragma once

#include "memory.h"

bool cuda_copy_later(void *to, const void *from, uint64_t size);
/* Waits for all such copies. */
bool cuda_wait(void);
