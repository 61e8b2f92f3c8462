/* What every C test includes. A program defines test_suite(), and main.c runs it. */
#pragma once

#include "base/util.h"
#include "support/random.h"

#include <check.h>

Suite *test_suite(void);

/* The seed of a property test: $KVFERRY_SEED, or a fixed one. A failed run prints it. */
uint64_t test_seed(void);

void test_note_skip(const char *format, ...) PRINTF_LIKE(1, 2);

/* Leaves a test's own function, and has it counted as skipped for this reason. */
#define SKIP(...)                                                                                  \
    do {                                                                                           \
        test_note_skip(__VA_ARGS__);                                                               \
        return;                                                                                    \
    } while (0)
