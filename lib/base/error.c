/* What callers can ask about errors. This thread's latest message is the library's only state. */
#include "base/text.h"

static _Thread_local char last_error[KVF_MESSAGE_SIZE];

void kvf_private_set_error(const char *text)
{
    text_copy(last_error, sizeof last_error, text);
}

const char *kvf_last_error(void)
{
    return last_error;
}

const char *kvf_error_name(int error)
{
    static const char *const names[] = {
        "ok",       "invalid", "limit",   "no_memory", "busy",     "duplicate",
        "stale",    "layout",  "pending", "deadline",  "aborted",  "declined",
        "mismatch", "missing", "link",    "auth",      "protocol", "transport",
        "checksum", "device",  "system",  "closed",    "forked",   "expired",
    };
    return error <= 0 && error > -(int)COUNT_OF(names) ? names[-error] : "unknown";
}

const char *kvf_version(void)
{
    return KVF_VERSION;
}
