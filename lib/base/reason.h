/* Errors. An internal function returns 0 or a negative kvf_error, and words the cause in a
 * `struct reason`. A public one passes that through publish(). */
#pragma once

#include "base/util.h"
#include "kvferry.h"

#include <inttypes.h>

struct reason {
    int code;
    char text[KVF_MESSAGE_SIZE]; /* one line of printable UTF-8, whatever went into it */
};

/* Sets the reason and gives the code. The arguments may include the reason's own text. */
#define refuse(reason, code, ...) (reason_format((reason), (code), __VA_ARGS__), (code))
#define refuse_memory(reason) refuse(reason, KVF_ERR_NO_MEMORY, "out of memory")
/* The same, followed by ": " and the words for the current errno. */
#define refuse_errno(reason, code, ...) (reason_format_errno((reason), (code), __VA_ARGS__), (code))

void reason_format(struct reason *reason, int code, const char *format, ...) PRINTF_LIKE(3, 4);
void reason_format_errno(struct reason *reason, int code, const char *format, ...)
    PRINTF_LIKE(3, 4);

/* Returns `result`. If it is negative, the reason becomes this thread's kvf_last_error(). */
int publish(int result, const struct reason *reason);

/* Exported for libkvferry-store, which has a copy of this folder but for error.c. */
KVF_API void kvf_private_set_error(const char *text);

/* Copies a caller's size-tagged struct into `ours`, zeroing what an older caller lacks. NULL reads
 * as all defaults. A newer caller's extra fields must be zero. */
int struct_read(void *ours, size_t size, const void *theirs, const char *name,
                struct reason *reason);
/* Fills as much of a caller's size-tagged struct as it has room for. */
int struct_write(void *theirs, const void *ours, size_t size, const char *name,
                 struct reason *reason);
