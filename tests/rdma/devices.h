/* The devices that tests/rdma/run has chosen, and the guest's cables. */
#pragma once

#include "support/test.h"

enum { SENDER, RECEIVER };

/* One side's part of $KVFERRY_TEST_DEVICES, or NULL for all. */
const char *devices_of(int side);

/* Runs a program, such as "ip link set a1 down", and fails the test if it fails. */
void command(const char *format, ...) PRINTF_LIKE(1, 2);

/* Only the guest's cables are ours to cut. */
bool in_guest(void);
/* Sets both cables up, with nothing on them. */
void restore_cables(void);
/* Bytes that have left an interface. */
uint64_t bytes_sent(const char *interface);

/* The number that follows the first `"name":` in some JSON; there must be one. */
uint64_t json_number(const char *json, const char *name);
