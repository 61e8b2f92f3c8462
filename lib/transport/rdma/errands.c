#include "transport/rdma/errands.h"

#include "system/thread.h"

#include <stdlib.h>
#include <sys/eventfd.h>

static void *run_errands(void *argument)
{
    struct errands *errands = argument;
    pthread_mutex_lock(&errands->lock);
    while (!errands->ending || !list_empty(&errands->waiting)) {
        if (list_empty(&errands->waiting)) {
            condition_wait(&errands->changed, &errands->lock, NEVER);
            continue;
        }
        struct queues *queues = LIST_POP(&errands->waiting, struct queues, errand);
        bool discarded = queues->discarded;
        pthread_mutex_unlock(&errands->lock);
        if (discarded)
            queues_destroy(queues);
        else
            queues_prepare(queues);
        pthread_mutex_lock(&errands->lock);
        if (discarded) {
            free(queues);
        } else {
            queues->prepared = true;
            eventfd_write(errands->bell, 1);
        }
    }
    pthread_mutex_unlock(&errands->lock);
    return NULL;
}

void errands_init(struct errands *errands, int bell)
{
    *errands = (struct errands){.bell = bell};
    pthread_mutex_init(&errands->lock, NULL);
    condition_init(&errands->changed);
    list_init(&errands->waiting);
}

void errands_finish(struct errands *errands)
{
    pthread_mutex_lock(&errands->lock);
    errands->ending = true;
    pthread_cond_signal(&errands->changed);
    pthread_mutex_unlock(&errands->lock);
    if (errands->started)
        pthread_join(errands->thread, NULL);
    pthread_cond_destroy(&errands->changed);
    pthread_mutex_destroy(&errands->lock);
}

static void ask(struct errands *errands, struct queues *queues, bool discard)
{
    pthread_mutex_lock(&errands->lock);
    queues->prepared = false;
    queues->discarded = discard;
    if (list_empty(&queues->errand))
        list_append(&errands->waiting, &queues->errand);
    pthread_cond_signal(&errands->changed);
    pthread_mutex_unlock(&errands->lock);
}

int errands_prepare(struct errands *errands, struct queues *queues, struct reason *reason)
{
    if (!errands->started) {
        int result = thread_start(&errands->thread, "kvferry-rdma", run_errands, errands, reason);
        if (result)
            return result;
        errands->started = true;
    }
    ask(errands, queues, false);
    return 0;
}

bool errands_prepared(struct errands *errands, const struct queues *queues)
{
    pthread_mutex_lock(&errands->lock);
    bool prepared = queues->prepared;
    pthread_mutex_unlock(&errands->lock);
    return prepared;
}

void errands_discard(struct errands *errands, struct queues *queues)
{
    if (errands->started)
        ask(errands, queues, true);
    else
        free(queues);
}
