#pragma once

#include "support/test.h"

TCase *handshake_tests(void);
