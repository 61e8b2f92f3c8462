/* A few seeds as a C test, so that the sanitizers see them. test_simulator.py runs many more. */
#include "simulator/world.h"
#include "support/test.h"

START_TEST(the_rules_hold_and_the_runs_reach_every_ending)
{
    static const int endings[] = {KVF_OK,           KVF_ERR_NO_MEMORY, KVF_ERR_LAYOUT,
                                  KVF_ERR_DEADLINE, KVF_ERR_ABORTED,   KVF_ERR_DECLINED,
                                  KVF_ERR_MISMATCH, KVF_ERR_MISSING,   KVF_ERR_LINK};
    struct outcomes outcomes = {0};
    for (uint64_t i = 0; i < 500; i++)
        simulate(test_seed() + i, reader_of(NULL, 0), false, &outcomes);
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        ck_assert_msg(outcomes.counts[-endings[i]], "none ended %s", kvf_error_name(endings[i]));
}
END_TEST

START_TEST(a_peer_that_lies_reaches_no_page_that_was_not_offered)
{
    struct random random = {test_seed()};
    struct outcomes outcomes = {0};
    /* About one in a thousand has a peer come back with another layout under the old number. */
    for (uint64_t i = 0; i < 4000; i++) {
        uint8_t damage[90];
        for (size_t at = 0; at < sizeof damage; at += 3) {
            damage[at] = (uint8_t)random_below(&random, 24);
            damage[at + 1] = (uint8_t)random_next(&random);
            damage[at + 2] = (uint8_t)(1U << random_below(&random, 8));
        }
        simulate(test_seed() + i, reader_of(damage, sizeof damage), false, &outcomes);
    }
    ck_assert_uint_gt(outcomes.counts[-KVF_ERR_PROTOCOL], 0);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("simulator");
    TCase *tests = tcase_create("simulator");
    tcase_add_test(tests, the_rules_hold_and_the_runs_reach_every_ending);
    tcase_add_test(tests, a_peer_that_lies_reaches_no_page_that_was_not_offered);
    suite_add_tcase(suite, tests);
    return suite;
}
