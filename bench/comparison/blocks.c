/* What Python is too slow for: the memcpy baseline, checking bytes, and starting two processes at
 * one moment. Blocks are given by their addresses. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

// NOLINTBEGIN(clang-diagnostic-missing-prototypes): only ctypes calls these

#define HUGE_PAGE ((size_t)2 << 20)
#define COLLAPSE 25 /* MADV_COLLAPSE, from Linux 6.1 */

/* Huge pages, as NumPy and PyTorch would get for so large an array. */
char *shared_pool(size_t size, bool *huge)
{
    char *room = mmap(NULL, size + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED)
        return NULL;
    char *pool = mmap(room + -(uintptr_t)room % HUGE_PAGE, size, PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    if (pool == MAP_FAILED)
        return NULL;
    madvise(pool, size, MADV_HUGEPAGE);
    *huge = true;
    for (size_t at = 0; at < size; at += HUGE_PAGE) {
        pool[at] = 0;
        *huge &= madvise(pool + at, HUGE_PAGE, COLLAPSE) == 0;
    }
    return pool;
}

struct blocks {
    char *const *to, *const *from;
    size_t count, size;
};

static void *copy_some(void *argument)
{
    const struct blocks *blocks = argument;
    for (size_t i = 0; i < blocks->count; i++)
        memcpy(blocks->to[i], blocks->from[i], blocks->size);
    return NULL;
}

bool copy_blocks(char *const *to, char *const *from, size_t count, size_t size, bool two_threads)
{
    size_t half = two_threads ? count / 2 : 0;
    struct blocks theirs = {to, from, half, size};
    pthread_t thread;
    if (half && pthread_create(&thread, NULL, copy_some, &theirs))
        return false;
    copy_some(&(struct blocks){to + half, from + half, count - half, size});
    return !half || !pthread_join(thread, NULL);
}

/* Whether each block equals its source and the rest of the pool is zero. Leaves the blocks zero. */
bool check_and_clear(char *const *to, char *const *from, size_t count, size_t size,
                     const char *pool, size_t pool_size)
{
    bool right = true;
    for (size_t i = 0; i < count; i++) {
        right &= memcmp(to[i], from[i], size) == 0;
        memset(to[i], 0, size);
    }
    return right && !pool[0] && memcmp(pool, pool + 1, pool_size - 1) == 0;
}

/* Returns once both of two processes have called it as many times. */
void meet(_Atomic uint64_t *arrivals)
{
    uint64_t both = (atomic_fetch_add(arrivals, 1) | 1) + 1;
    for (uint64_t spins = 0; atomic_load(arrivals) < both; spins++)
        if (spins > 10000000) /* the other may be waiting for this very core */
            sched_yield();
}

// NOLINTEND(clang-diagnostic-missing-prototypes)
