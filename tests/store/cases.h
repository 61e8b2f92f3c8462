#pragma once

#include "store/rig.h"
#include "support/test.h"

#define OK(call) ck_assert_msg((call) == 0, "%s: %s", #call, kvf_last_error())

TCase *file_cases(void);
TCase *model_cases(void);
TCase *scarcity_cases(void);
TCase *space_cases(void);
