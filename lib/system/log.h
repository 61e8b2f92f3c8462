/* An engine's log: a callback, or else a ring of the latest lines. Thread-safe. */
#pragma once

#include "base/reason.h"

#include <pthread.h>

#define LOG_LINES 256

struct log {
    int level;
    kvf_log_callback *callback;
    void *context;
    pthread_mutex_t lock;
    pthread_cond_t written;
    uint64_t first, end; /* the unread lines, counted from the start */
    bool ended;
    struct reason lines[LOG_LINES]; /* `code` holds the level */
};

void log_init(struct log *log, int level, kvf_log_callback *callback, void *context);
void log_destroy(struct log *log);
/* `log` may be NULL. The line is escaped, so any text may go into it. */
void log_write(struct log *log, int level, const char *format, ...) PRINTF_LIKE(3, 4);
/* Returns the oldest line's level, KVF_ERR_PENDING at `until`, or KVF_ERR_CLOSED once ended. */
int log_read(struct log *log, char message[KVF_MESSAGE_SIZE], uint64_t until);
void log_end(struct log *log);
