/* A function that gives bool has said why it failed through fail() or check(). */
#pragma once

#include <inttypes.h>
#include <kvferry.h>
#include <stdbool.h>
#include <time.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

enum role { SENDER, RECEIVER };

void set_failure(const char *format, ...) __attribute__((format(printf, 1, 2)));
const char *failure(void);

#define fail(...) (set_failure(__VA_ARGS__), false)

/* Whether a call to kvferry went well. */
static inline bool check(int result)
{
    return result >= 0 || fail("%s", kvf_last_error());
}

static inline uint64_t smaller(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline double seconds_on(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static inline double wall_seconds(void)
{
    return seconds_on(CLOCK_MONOTONIC);
}

static inline double cpu_seconds(void)
{
    return seconds_on(CLOCK_PROCESS_CPUTIME_ID);
}
