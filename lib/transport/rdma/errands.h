/* Making, connecting and destroying queues takes a NIC milliseconds, and a second when the peer's
 * address does not answer. A thread does it, so that the pump goes on serving the other rails. */
#pragma once

#include "transport/rdma/queues.h"

#include <pthread.h>

struct errands {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_t thread;
    bool started, ending;
    struct list waiting;
    int bell; /* an eventfd, rung when queues have been prepared */
};

/* The descriptor stays the caller's. */
void errands_init(struct errands *errands, int bell);
/* Waits for all that has been asked. */
void errands_finish(struct errands *errands);

/* Has queues_prepare() run. The queues are the thread's until errands_prepared() says so. */
int errands_prepare(struct errands *errands, struct queues *queues, struct reason *reason);
bool errands_prepared(struct errands *errands, const struct queues *queues);
/* Destroys and frees the queues soon, whatever they are in the middle of. */
void errands_discard(struct errands *errands, struct queues *queues);
