/* Runs a fuzz target without libFuzzer: on its corpus, and on seeded noise. */
#include "support/fuzz.h"
#include "support/test.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>

/* The copy has the exact size, so that a sanitizer sees a read past the end. */
static void feed(const uint8_t *bytes, size_t size)
{
    uint8_t *copy = malloc(size ? size : 1);
    if (!copy)
        ck_abort_msg("out of memory");
    memcpy(copy, bytes, size);
    int result = LLVMFuzzerTestOneInput(copy, size);
    free(copy);
    ck_assert_int_eq(result, 0);
}

static void feed_corpus(const char *folder)
{
    static uint8_t bytes[1 * MIB];
    char pattern[4096];
    glob_t found;
    snprintf(pattern, sizeof pattern, "%s/*", folder);
    if (glob(pattern, 0, NULL, &found) != 0)
        return;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        FILE *file = fopen(found.gl_pathv[i], "rb");
        ck_assert_msg(file, "cannot open %s", found.gl_pathv[i]);
        size_t size = fread(bytes, 1, sizeof bytes, file);
        fclose(file);
        feed(bytes, size);
    }
    globfree(&found);
}

START_TEST(the_target_survives_its_corpus_and_noise)
{
    const char *folder = getenv("KVFERRY_CORPUS");
    if (folder)
        feed_corpus(folder);

    struct random random = {test_seed()};
    uint8_t bytes[256] = {0};
    for (size_t size = 0; size <= sizeof bytes; size++) {
        random_fill(&random, bytes, size);
        feed(bytes, size);
    }
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("replay");
    TCase *cases = tcase_create("replay");
    tcase_add_test(cases, the_target_survives_its_corpus_and_noise);
    suite_add_tcase(suite, cases);
    return suite;
}
