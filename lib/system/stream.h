#pragma once

#include "kvferry.h"

/* Like memcpy(), but past the cache, which is quicker for what would not fit there anyway.
 * memory/host/ has it, and exports it for libkvferry-store. Any thread. */
KVF_API void kvf_private_stream(void *to, const void *from, uint64_t size);
