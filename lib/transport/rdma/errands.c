#include "transport/rdma/errands.h"

#include "system/thread.h"

#include <stdlib.h>
#include <sys/eventfd.h>

static void dispose(struct queues *queues)
{
    queues_destroy(queues);
    free(queues);
}

static void *run_errands(void *argument)
{
    struct runner *runner = argument;
    struct errands *errands = runner->errands;
    pthread_mutex_lock(&errands->lock);
    while (!list_empty(&errands->waiting)) {
        struct queues *queues = LIST_POP(&errands->waiting, struct queues, errand);
        if (!queues->discarded) {
            pthread_mutex_unlock(&errands->lock);
            queues_prepare(queues);
            pthread_mutex_lock(&errands->lock);
        }
        if (queues->discarded) {
            pthread_mutex_unlock(&errands->lock);
            dispose(queues);
            pthread_mutex_lock(&errands->lock);
        } else {
            queues->away = false;
            eventfd_write(errands->bell, 1);
        }
    }
    runner->running = false;
    pthread_mutex_unlock(&errands->lock);
    return NULL;
}

void errands_init(struct errands *errands, int bell)
{
    *errands = (struct errands){.bell = bell};
    pthread_mutex_init(&errands->lock, NULL);
    list_init(&errands->waiting);
}

static void join(struct runner *runner)
{
    if (runner->errands)
        pthread_join(runner->thread, NULL);
    runner->errands = NULL;
}

void errands_finish(struct errands *errands)
{
    for (size_t i = 0; i < RUNNER_LIMIT; i++)
        join(&errands->runners[i]);
    pthread_mutex_destroy(&errands->lock);
}

/* Under the lock. Fails only if no thread runs and none can start. */
static int send_away(struct errands *errands, struct queues *queues, struct reason *reason)
{
    struct runner *spare = NULL;
    bool any_running = false;
    for (struct runner *runner = errands->runners; runner < errands->runners + RUNNER_LIMIT;
         runner++) {
        any_running |= runner->running;
        if (!runner->running) {
            join(runner);
            spare = runner;
        }
    }
    if (spare) {
        spare->errands = errands;
        spare->running = !thread_start(&spare->thread, "kvferry-rdma", run_errands, spare, reason);
        if (!spare->running)
            spare->errands = NULL;
        if (!spare->running && !any_running)
            return reason->code;
    }
    queues->away = true;
    list_append(&errands->waiting, &queues->errand);
    return 0;
}

int errands_prepare(struct errands *errands, struct queues *queues, struct reason *reason)
{
    pthread_mutex_lock(&errands->lock);
    int result = send_away(errands, queues, reason);
    pthread_mutex_unlock(&errands->lock);
    return result;
}

bool errands_prepared(struct errands *errands, const struct queues *queues)
{
    pthread_mutex_lock(&errands->lock);
    bool prepared = !queues->away;
    pthread_mutex_unlock(&errands->lock);
    return prepared;
}

void errands_discard(struct errands *errands, struct queues *queues)
{
    struct reason reason;
    pthread_mutex_lock(&errands->lock);
    queues->discarded = true;
    bool taken = queues->away || !send_away(errands, queues, &reason);
    pthread_mutex_unlock(&errands->lock);
    if (!taken)
        dispose(queues);
}
