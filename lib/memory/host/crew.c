#include "memory/host/crew.h"

#include "system/clock.h"
#include "system/thread.h"

#include <sched.h>

#define LEAST_PART (64 * KIB)
#define PARTS_FOR_A_THREAD 4
/* Long enough to bridge the pump's turn between two slices of one move. */
#define SPIN_TIME (50 * MICROSECOND)

static uint32_t usable_cores(void)
{
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) ? CPU_SETSIZE : (uint32_t)CPU_COUNT(&cores);
}

void crew_init(struct crew *crew, const struct memory_settings *settings)
{
    uint32_t cores = usable_cores();
    uint32_t wish = (uint32_t)min_u64(settings->copy_threads, CREW_LIMIT);
    *crew = (struct crew){.path = copy_path_at(0), .settings = settings};
    /* A packed move keeps a core busy on each side already, while the sender of a direct one
     * rests. A host runs several ranks, and a few threads are enough to fill a memory bus. */
    crew->direct_threads =
        wish ? wish : (uint32_t)min_u64(max_u64(cores / 8, min_u64(cores, 2)), 4);
    crew->packed_threads = wish ? wish : (uint32_t)min_u64(max_u64(cores / 16, 1), 4);
    pthread_mutex_init(&crew->lock, NULL);
    condition_init(&crew->called);
}

void crew_destroy(struct crew *crew)
{
    pthread_mutex_lock(&crew->lock);
    crew->stopping = true;
    pthread_cond_broadcast(&crew->called);
    pthread_mutex_unlock(&crew->lock);
    for (uint32_t i = 0; i < crew->started; i++)
        pthread_join(crew->threads[i], NULL);
    pthread_cond_destroy(&crew->called);
    pthread_mutex_destroy(&crew->lock);
}

/* Called with the lock, which it lets go. Returns whether it finished the copy. */
static bool copy_next_part(struct crew *crew)
{
    struct copy *copy = crew->copy;
    uint64_t skip = crew->claimed;
    uint64_t size = min_u64(crew->part_size, copy->size - skip);
    crew->claimed += size;
    if (crew->claimed == copy->size)
        crew->copy = NULL;
    pthread_mutex_unlock(&crew->lock);
    copy_part(crew->path, copy, skip, size);
    return atomic_fetch_sub(&copy->pending, 1) == 1;
}

static void spin_for_work(struct crew *crew)
{
    uint64_t until = clock_now() + SPIN_TIME;
    while (!atomic_load_explicit(&crew->copy, memory_order_relaxed) && clock_now() < until)
        continue;
}

static void *help(void *argument)
{
    struct crew *crew = argument;
    for (;;) {
        pthread_mutex_lock(&crew->lock);
        crew->sleepers++;
        while (!crew->copy && !crew->stopping)
            condition_wait(&crew->called, &crew->lock, NEVER);
        crew->sleepers--;
        if (!crew->copy) {
            pthread_mutex_unlock(&crew->lock);
            return NULL;
        }
        /* While another copy is open the pump is at work, and will see for itself. */
        if (copy_next_part(crew) && !crew->copy && crew->settings->poller)
            poller_ring(crew->settings->poller);
        spin_for_work(crew);
    }
}

static void hire(struct crew *crew, uint32_t helpers)
{
    struct reason reason;
    for (; crew->started < helpers; crew->started++) {
        if (thread_start(&crew->threads[crew->started], "kvferry-copy", help, crew, &reason)) {
            crew->direct_threads = crew->started + 1;
            crew->packed_threads = (uint32_t)min_u64(crew->packed_threads, crew->direct_threads);
            log_write(crew->settings->log, KVF_LOG_WARNING, "copying with %" PRIu32 " threads: %s",
                      crew->direct_threads, reason.text);
            return;
        }
    }
}

void crew_copy(struct crew *crew, struct copy *copy)
{
    uint32_t threads = copy->kind == COPY_DIRECT ? crew->direct_threads : crew->packed_threads;
    if (threads == 1 || copy->size < 2 * LEAST_PART) {
        copy_part(crew->path, copy, 0, copy->size);
        atomic_store_explicit(&copy->pending, 0, memory_order_relaxed);
        return;
    }
    hire(crew, threads - 1);
    pthread_mutex_lock(&crew->lock);
    crew->part_size =
        round_up(divide_up(copy->size, (uint64_t)threads * PARTS_FOR_A_THREAD), LEAST_PART);
    crew->claimed = 0;
    copy->pending = (uint32_t)divide_up(copy->size, crew->part_size);
    crew->copy = copy;
    for (uint32_t i = 1; i < threads && i <= crew->sleepers; i++)
        pthread_cond_signal(&crew->called);
    while (crew->copy) {
        copy_next_part(crew);
        pthread_mutex_lock(&crew->lock);
    }
    pthread_mutex_unlock(&crew->lock);
}
