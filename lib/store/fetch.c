/* Reads from nodes, in rounds: stage what is not in their memory, read, and confirm.
 *
 * A read is one-sided, so a node may end the lease and reuse the memory meanwhile. Leases never
 * come back, so one that still stands after the read has stood all through it. Without that answer
 * the bytes may be another value's, and are wiped. */
#include "store/session.h"

#include "system/clock.h"

#include <stdlib.h>

#define ROUND_RANGES 262144
#define BUSY_PAUSE (2 * MILLISECOND)

struct cursor {
    size_t next;   /* the first piece that is not all read */
    uint64_t done; /* how much of it is */
};

struct errand {
    struct exchange exchange;
    struct party *party;
    const struct piece *pieces;
    const uint32_t *extents;
    size_t count;
    struct cursor cursor, round_start;
    bool in_round;
    struct buffer direct, staged; /* the round's pieces */
    struct buffer ranges;
    uint64_t stage;
    kvf_transfer read;
    struct reason failure;
};

static void add_range(struct errand *errand, const struct piece *piece, uint64_t remote)
{
    put_bytes(&errand->ranges, &(kvf_range){piece->address, remote, piece->size},
              sizeof(kvf_range));
}

static void plan_round(const struct session *session, const struct batch *batch,
                       struct errand *errand)
{
    struct cursor *cursor = &errand->cursor;
    uint64_t room = STAGE_SIZE;
    errand->round_start = *cursor;
    errand->direct.size = errand->staged.size = errand->ranges.size = 0;
    errand->stage = errand->read = 0;
    while (cursor->next < errand->count && room &&
           COUNT_IN(&errand->staged, struct piece) < MESSAGE_RANGES &&
           COUNT_IN(&errand->ranges, kvf_range) < ROUND_RANGES) {
        struct piece part = errand->pieces[cursor->next];
        uint32_t place = errand->extents[cursor->next];
        part.address += cursor->done;
        part.offset += cursor->done;
        part.size -= cursor->done;
        if (faults_code(&batch->faults, part.item)) {
            /* An earlier part of the value has failed. */
        } else if (place == NO_EXTENTS) {
            part.size = min_u64(part.size, room);
            room -= part.size;
            put_bytes(&errand->staged, &part, sizeof part);
        } else {
            const void *extents = ITEMS_OF(&session->extents, uint64_t) + place;
            uint64_t remote = extents_locate(extents, part.offset, &part.size);
            add_range(errand, &part, remote);
            put_bytes(&errand->direct, &part, sizeof part);
        }
        cursor->done += part.size;
        if (cursor->done == errand->pieces[cursor->next].size)
            *cursor = (struct cursor){cursor->next + 1, 0};
    }
}

static void ask_to_stage(const struct batch *batch, struct errand *errand)
{
    struct buffer *request = &errand->exchange.request;
    const struct piece *pieces = ITEMS_OF(&errand->staged, struct piece);
    size_t count = COUNT_IN(&errand->staged, struct piece);
    request_begin(request, VERB_STAGE, batch->store->name);
    put_u64(request, errand->party->lease);
    put_u32(request, (uint32_t)count);
    for (size_t i = 0; i < count; i++) {
        put_u32(request, pieces[i].slot);
        put_u64(request, pieces[i].offset);
        put_u64(request, pieces[i].size);
    }
    exchange_send(&errand->exchange, batch->deadline);
}

static int take_stage(struct batch *batch, struct errand *errand)
{
    struct exchange *exchange = &errand->exchange;
    const struct piece *pieces = ITEMS_OF(&errand->staged, struct piece);
    if (exchange_receive(exchange, batch->deadline))
        return exchange->failure.code;
    errand->stage = get_u64(&exchange->reply);
    uint64_t address = get_u64(&exchange->reply);
    for (size_t i = 0; i < COUNT_IN(&errand->staged, struct piece); i++) {
        struct reason reason;
        if (get_fault(&exchange->reply, exchange->member->address, &reason))
            faults_set(&batch->faults, pieces[i].item, &reason);
        else
            add_range(errand, &pieces[i], address);
        address += pieces[i].size;
    }
    return exchange_check(exchange);
}

static void fail_the_rest(struct batch *batch, struct errand *errand, const struct reason *reason)
{
    for (size_t i = errand->round_start.next; i < errand->count; i++)
        faults_set(&batch->faults, errand->pieces[i].item, reason);
    errand->cursor.next = errand->count;
    errand->in_round = false;
}

static void start_read(struct batch *batch, struct errand *errand)
{
    const struct member *member = errand->party->member;
    int result = errand->staged.size ? take_stage(batch, errand) : 0;
    if (result == KVF_ERR_BUSY) {
        errand->cursor = errand->round_start;
        errand->in_round = false;
        return;
    }
    if (result) {
        fail_the_rest(batch, errand, &errand->exchange.failure);
        return;
    }
    kvf_options options = options_until(batch->deadline);
    options.flags = KVF_PLAIN_MEMORY | KVF_MUST_EXIST;
    if (errand->ranges.failed || errand->direct.failed || errand->staged.failed)
        (void)refuse_memory(&errand->failure);
    else if (errand->ranges.size)
        (void)from_engine(kvf_read(member->engine, member->group, 0,
                                   ITEMS_OF(&errand->ranges, kvf_range),
                                   COUNT_IN(&errand->ranges, kvf_range), &options, &errand->read),
                          &errand->failure);
}

static void ask_to_confirm(const struct session *session, const struct batch *batch,
                           struct errand *errand)
{
    const struct member *member = errand->party->member;
    if (errand->read)
        (void)transfer_finish(member->engine, errand->read, batch->deadline, &errand->failure);
    /* A get from one node has nothing to fail over to, and saves a round trip. */
    bool ends = session->duration == NEVER && errand->cursor.next == errand->count &&
                COUNT_IN(&session->parties, struct party) == 1;
    request_confirm(&errand->exchange.request, batch->store->name, errand->party->lease,
                    errand->stage, 0, ends);
    exchange_send(&errand->exchange, batch->deadline);
    if (ends && !errand->exchange.failure.code && !errand->failure.code)
        errand->party->lease = 0;
}

static void wipe(kvf_engine *engine, const struct buffer *pieces)
{
    for (size_t i = 0; i < COUNT_IN(pieces, struct piece); i++)
        piece_wipe(engine, &ITEMS_OF(pieces, struct piece)[i]);
}

static void end_round(struct batch *batch, struct errand *errand)
{
    bool stood = !exchange_receive(&errand->exchange, batch->deadline);
    if (!stood && errand->read) {
        wipe(batch->store->engine, &errand->direct);
        wipe(batch->store->engine, &errand->staged);
    }
    if (!stood) {
        fail_the_rest(batch, errand, &errand->exchange.failure);
    } else if (errand->failure.code) {
        blame_member(errand->party->member, &errand->failure);
        fail_the_rest(batch, errand, &errand->failure);
    }
}

/* Returns whether there is more to do. */
static bool run_round(struct session *session, struct batch *batch, struct errand *errands,
                      size_t count)
{
    struct errand *end = errands + count;
    struct reason late = {0};
    bool more = false;
    bool moved = false;
    (void)deadline_check(batch->deadline, &late);
    for (struct errand *errand = errands; errand < end; errand++) {
        if (!(errand->in_round = errand->cursor.next < errand->count))
            continue;
        plan_round(session, batch, errand);
        if (late.code)
            fail_the_rest(batch, errand, &late);
        else if (errand->staged.size)
            ask_to_stage(batch, errand);
    }
    for (struct errand *errand = errands; errand < end; errand++)
        if (errand->in_round)
            start_read(batch, errand);
    for (struct errand *errand = errands; errand < end; errand++)
        if (errand->in_round)
            ask_to_confirm(session, batch, errand);
    for (struct errand *errand = errands; errand < end; errand++) {
        moved |= errand->in_round;
        if (errand->in_round)
            end_round(batch, errand);
        more |= errand->cursor.next < errand->count;
    }
    struct timespec pause = timespec_of(BUSY_PAUSE);
    if (more && !moved)
        nanosleep(&pause, NULL);
    return more;
}

int fetch_shares(struct session *session, struct batch *batch, const struct share *shares,
                 struct reason *reason)
{
    struct party *parties = ITEMS_OF(&session->parties, struct party);
    size_t party_count = COUNT_IN(&session->parties, struct party);
    struct errand *errands = malloc((party_count + 1) * sizeof *errands);
    size_t count = 0;
    if (!errands)
        return refuse_memory(reason);
    for (size_t i = 0; i < party_count; i++)
        if (shares[i].extents.size)
            errands[count++] = (struct errand){.exchange.member = parties[i].member,
                                               .party = &parties[i],
                                               .pieces = ITEMS_OF(&shares[i].pieces, struct piece),
                                               .extents = ITEMS_OF(&shares[i].extents, uint32_t),
                                               .count = COUNT_IN(&shares[i].extents, uint32_t)};
    while (run_round(session, batch, errands, count))
        continue;
    for (size_t i = 0; i < count; i++) {
        exchange_destroy(&errands[i].exchange);
        buffer_free(&errands[i].direct);
        buffer_free(&errands[i].staged);
        buffer_free(&errands[i].ranges);
    }
    free(errands);
    return 0;
}
