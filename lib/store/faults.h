/* Why each item of a batch failed. Most share a cause, so its words are kept once. */
#pragma once

#include "base/bytes.h"
#include "base/reason.h"

struct fault {
    int32_t code;
    uint32_t text; /* 1 + its place in `texts`, or 0 */
};

struct faults {
    struct fault *items;
    struct buffer texts;
    uint32_t latest;
};

int faults_init(struct faults *faults, size_t count, struct reason *reason);
void faults_destroy(struct faults *faults);

/* An item keeps its first fault. */
void faults_set(struct faults *faults, size_t item, const struct reason *reason);
void faults_format(struct faults *faults, size_t item, int code, const char *format, ...)
    PRINTF_LIKE(4, 5);
const char *faults_text(const struct faults *faults, size_t item);

static inline int faults_code(const struct faults *faults, size_t item)
{
    return faults->items[item].code;
}

/* Replaces the fault by one with no words of its own, or for 0 by none. */
static inline void faults_reset(struct faults *faults, size_t item, int code)
{
    faults->items[item] = (struct fault){code, 0};
}
