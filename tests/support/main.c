#include "support/test.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

uint64_t test_seed(void)
{
    const char *text = getenv("KVFERRY_SEED");
    return text ? strtoull(text, NULL, 0) : 1;
}

/* Check has no skipped state, so tests/run subtracts these lines from its count of passes. */
void test_note_skip(const char *format, ...)
{
    char reason[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    printf("skipped: %s: %s\n", tcase_name(), reason);
    fflush(stdout);
}

int main(void)
{
    /* Check's own 4 s is too short for a loaded machine, a sanitizer or an emulator. */
    setenv("CK_DEFAULT_TIMEOUT", "120", 0);

    SRunner *runner = srunner_create(test_suite());
    srunner_run_all(runner, CK_ENV);
    int run = srunner_ntests_run(runner);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);

    if (failed)
        printf("replay with KVFERRY_SEED=%" PRIu64 "\n", test_seed());
    return run > 0 && failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
