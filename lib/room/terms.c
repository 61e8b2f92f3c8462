/* A sender's view of a receiver's verdict. */
#include "base/text.h"
#include "room/link.h"
#include "wire/layouts.h"

#include <stdlib.h>
#include <string.h>

bool names_have(const struct buffer *names, const char *name)
{
    for (size_t at = 0; at < names->size; at += strlen((const char *)names->data + at) + 1)
        if (!strcmp((const char *)names->data + at, name))
            return true;
    return false;
}

void terms_drop(struct terms *terms)
{
    if (!terms || --terms->users)
        return;
    if (terms->plan)
        plan_free(terms->plan);
    kvf_layout_destroy(terms->theirs);
    buffer_free(&terms->pools);
    free(terms);
}

static int read_terms(const struct core *core, const struct link *link,
                      const struct message *message, struct terms *terms, struct reason *reason)
{
    struct reader body = message->body;
    if (get_layout(&body, &terms->theirs, reason))
        return reason->code;
    if (message->code) {
        char who[PEER_NAME_SIZE + 32];
        text_format(who, sizeof who, "receiver rank %u (%s)", terms->theirs->rank, link->name);
        message_get_reason(message, who, &terms->rejection);
        return 0;
    }
    struct reader pools = get_blob(&body);
    if (body.failed || pools.size > POOL_NAMES_LIMIT * NAME_SIZE ||
        (pools.size && pools.data[pools.size - 1]))
        return refuse_message(reason, message, "is malformed");
    put_bytes(&terms->pools, pools.data, pools.size);
    if (terms->pools.failed)
        return refuse_memory(reason);
    if (!core->edition || terms->generation != core->edition->generation)
        return 0;
    return get_plan(&body, core->edition->layout, terms->theirs, &terms->plan, reason);
}

int hear_verdict(struct core *core, struct link *link, const struct message *message,
                 struct reason *reason)
{
    struct terms *terms = calloc(1, sizeof *terms);
    if (!terms)
        return refuse_memory(reason);
    terms->users = 1;
    terms->generation = message->number;
    if (read_terms(core, link, message, terms, reason)) {
        terms_drop(terms);
        return reason->code;
    }
    terms_drop(link->terms);
    link->terms = terms;
    if (terms->rejection.code && terms->generation == edition_generation(core->edition))
        core_log(core, core->edition ? KVF_LOG_ERROR : KVF_LOG_INFO, "%s", terms->rejection.text);
    return 0;
}
