/* All that goes to standard output, and the progress line on a terminal's standard error. */
#pragma once

#include "receiver.h"

void report_progress(const struct workload *workload, uint32_t done);
void report_end_progress(void);

/* The table grows row by row. JSON comes whole, so that a failure leaves no half of it. */
void report_row(const struct options *options, const struct result *result, bool first);
void report_json(const struct options *options, const struct result *results, size_t count);
void report_skip(const struct options *options, const char *reason);
void report_failure(const struct options *options);
