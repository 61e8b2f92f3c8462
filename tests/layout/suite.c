#include "layout/cases.h"

Suite *test_suite(void)
{
    Suite *suite = suite_create("layout");
    suite_add_tcase(suite, property_cases());
    return suite;
}
