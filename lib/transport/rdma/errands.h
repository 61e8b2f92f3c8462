/* Making, connecting and destroying queues takes a NIC milliseconds, and a second when the peer's
 * address does not answer. Threads do it, so that the pump goes on serving the other rails, and
 * several, so that a dead path does not hold up the good ones. They end when nothing is left. */
#pragma once

#include "transport/rdma/queues.h"

#include <pthread.h>

#define RUNNER_LIMIT 8

struct errands {
    pthread_mutex_t lock;
    struct list waiting;
    int bell; /* an eventfd, rung when queues have been prepared */
    struct runner {
        struct errands *errands; /* NULL if there is no thread to join */
        pthread_t thread;
        bool running;
    } runners[RUNNER_LIMIT];
};

/* The descriptor stays the caller's. */
void errands_init(struct errands *errands, int bell);
/* Waits for all that has been asked. */
void errands_finish(struct errands *errands);

/* Has queues_prepare() run. The queues are a thread's until errands_prepared() says so. */
int errands_prepare(struct errands *errands, struct queues *queues, struct reason *reason);
bool errands_prepared(struct errands *errands, const struct queues *queues);
/* Destroys and frees the queues soon, whatever they are in the middle of. */
void errands_discard(struct errands *errands, struct queues *queues);
