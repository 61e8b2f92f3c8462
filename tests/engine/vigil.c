/* How long the pump looks for work, on a clock of the test's own. */
#include "system/vigil.h"
#include "engine/rig.h"

#include "system/clock.h"

#define LOOK (10 * MICROSECOND)

/* It lies ahead of the real one, so that no offer of the core seems to have cost anything. */
static uint64_t start_time(void)
{
    return clock_now() + 3600 * SECOND;
}

static uint64_t look_after_work(struct patience *patience, uint64_t work)
{
    uint64_t now = start_time();
    struct vigil vigil = vigil_begin(patience, now);
    ck_assert(vigil_goes_on(&vigil, true, now += work));
    uint64_t worked_at = now;
    while (vigil_goes_on(&vigil, false, now += LOOK))
        ck_assert_uint_lt(now - worked_at, SECOND);
    return now - worked_at;
}

START_TEST(patience_follows_the_work_done_and_is_spent_once)
{
    struct patience patience = {0};
    ck_assert_uint_eq(look_after_work(&patience, 0), 50 * MICROSECOND);
    ck_assert_uint_eq(look_after_work(&patience, 100 * MICROSECOND), 440 * MICROSECOND);
    ck_assert_uint_eq(look_after_work(&patience, SECOND), 4040 * MICROSECOND);
    ck_assert_uint_eq(look_after_work(&patience, 0), 50 * MICROSECOND);
}
END_TEST

START_TEST(no_patience_is_spent_on_a_core_that_others_want)
{
    struct patience patience = {.crowded_until = NEVER};
    ck_assert_uint_eq(look_after_work(&patience, SECOND), 50 * MICROSECOND);
}
END_TEST

TCase *vigil_tests(void)
{
    TCase *tests = tcase_create("vigil");
    tcase_add_test(tests, patience_follows_the_work_done_and_is_spent_once);
    tcase_add_test(tests, no_patience_is_spent_on_a_core_that_others_want);
    return tests;
}
