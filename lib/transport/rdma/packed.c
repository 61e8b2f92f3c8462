/* Packed moves. The pusher gathers into its staging and announces the frames. The taker READs each
 * to the same offset in its own staging, scatters it, and gives credit. So the pusher's ring is the
 * only one, and no staging can be written from outside. */
#include "transport/flow.h"
#include "transport/rdma/rdma.h"

#include <stdlib.h>
#include <string.h>

#define DEFAULT_SIZE (8 * MIB)
#define LEAST_DEFAULT_SIZE MIB

struct stage {
    struct region region;
    struct staging staging;
};

struct arrival {
    struct frame_header header;
    struct walk_range range;
    struct walk walk;
    struct job job;
};

struct packed {
    uint64_t size; /* that both sides have */
    struct stage out, in;
    struct region theirs; /* the peer's `out` */
    struct outflow *outflow;
    struct inflow *inflow;
    /* Counts of the peer's frames. */
    uint64_t announced, accepted, credited;
    struct arrival arrivals[FLOW_FRAMES];
};

/* ---- Staging ---- */

static int stage_open(struct bundle *bundle, struct stage *stage, struct reason *reason)
{
    struct packed *packed = bundle->packed;
    if (!stage->region.base) {
        int result =
            pinned_create(&bundle->rdma->nics, bundle->rdma->base.host->memory, packed->size,
                          stage == &packed->out ? PIN_SHARED : PIN_PRIVATE, &stage->region, reason);
        if (result)
            return result;
        bundle->channel->staging_size += packed->size;
    }
    stage->staging.base = stage->region.base;
    stage->staging.size = packed->size;
    return 0;
}

static void stage_close(struct bundle *bundle, struct stage *stage)
{
    if (stage->region.base)
        memory_forget_staging(bundle->rdma->base.host->memory, &stage->staging);
    pinned_destroy(&bundle->rdma->nics, &stage->region);
}

/* Rooms flow towards the side that dialled. That staging is pinned now, while a failure can still
 * mean another transport, and the other direction's only if it is ever used. */
int packed_open(struct bundle *bundle, struct reason *reason)
{
    struct packed *packed = bundle->packed = calloc(1, sizeof *packed);
    if (packed)
        packed->inflow = inflow_open(bundle->channel);
    if (!packed || !packed->inflow)
        return refuse_memory(reason);
    uint64_t wanted = bundle->rdma->base.host->config->staging_size;
    packed->size = flow_staging_size(bundle->channel, DEFAULT_SIZE);
    for (;; packed->size /= 2) {
        int result =
            stage_open(bundle, bundle->channel->dialled ? &packed->in : &packed->out, reason);
        if (!result || wanted || packed->size == LEAST_DEFAULT_SIZE)
            return result;
    }
}

void packed_close(struct bundle *bundle)
{
    struct packed *packed = bundle->packed;
    if (!packed)
        return;
    for (uint64_t i = packed->accepted; i < packed->announced; i++)
        buffer_free(&packed->arrivals[i % FLOW_FRAMES].job.again);
    outflow_close(packed->outflow);
    inflow_close(packed->inflow);
    stage_close(bundle, &packed->out);
    stage_close(bundle, &packed->in);
    free(packed->theirs.transport_data);
    free(packed);
}

uint64_t packed_size(const struct bundle *bundle)
{
    return bundle->packed->size;
}

bool packed_agree(struct bundle *bundle, uint64_t their_size)
{
    if (their_size < LEAST_STAGING)
        return false;
    bundle->packed->size = min_u64(bundle->packed->size, their_size);
    return true;
}

/* ---- Pushing ---- */

static int begin_pushing(struct bundle *bundle, struct reason *reason)
{
    struct packed *packed = bundle->packed;
    int result = stage_open(bundle, &packed->out, reason);
    if (result)
        return result;
    packed->outflow = outflow_open(bundle->channel, &packed->out.staging);
    if (!packed->outflow)
        return refuse_memory(reason);
    struct buffer message = {0};
    put_u8(&message, SAY_STAGING);
    put_u64(&message, packed->out.region.address);
    put_u64(&message, packed->out.region.size);
    keys_encode(packed->out.region.transport_data, &message);
    bundle_say(bundle, &message);
    return 0;
}

void packed_move(struct bundle *bundle, struct move *move)
{
    struct packed *packed = bundle->packed;
    if (move->kind == MOVE_TAKE)
        inflow_add(packed->inflow, move);
    else if (packed->outflow || !begin_pushing(bundle, &move->result))
        outflow_add(packed->outflow, move);
    else
        channel_end_move(bundle->channel, move);
}

void packed_cancel(struct bundle *bundle, struct move *move)
{
    if (move->kind == MOVE_TAKE)
        inflow_cancel(bundle->packed->inflow, move);
    else if (bundle->packed->outflow)
        outflow_cancel(bundle->packed->outflow, move);
}

static bool push(struct bundle *bundle, uint64_t budget)
{
    struct outflow *outflow = bundle->packed->outflow;
    bool worked = outflow_progress(outflow, &budget);
    struct buffer message = {0};
    struct frame_header header;
    while (outflow_next(outflow, &header)) {
        if (!message.size)
            put_u8(&message, SAY_FRAMES);
        put_bytes(&message, &header, sizeof header);
        worked = true;
    }
    if (message.size || message.failed)
        bundle_say(bundle, &message);
    return worked;
}

/* ---- Taking ---- */

static bool hear_staging(struct bundle *bundle, struct reader *message)
{
    struct packed *packed = bundle->packed;
    if (packed->theirs.transport_data)
        return false;
    packed->theirs.address = get_u64(message);
    packed->theirs.size = get_u64(message);
    struct reason reason;
    if (keys_decode(message, bundle->peer.device_count, &packed->theirs, &reason) ||
        stage_open(bundle, &packed->in, &reason))
        bundle_fail(bundle, reason.code, "cannot use the peer's staging: %s", reason.text);
    return packed->theirs.size >= packed->size;
}

static bool hear_frames(struct bundle *bundle, struct reader *message)
{
    struct packed *packed = bundle->packed;
    while (message->size) {
        const uint8_t *bytes = get_bytes(message, sizeof(struct frame_header));
        if (!bytes || !packed->theirs.transport_data ||
            packed->announced - packed->credited == FLOW_FRAMES)
            return false;
        struct arrival *arrival = &packed->arrivals[packed->announced % FLOW_FRAMES];
        struct frame_header *header = &arrival->header;
        memcpy(header, bytes, sizeof *header);
        if (!header->size || !fits_in(header->offset, header->size, packed->size))
            return false;
        arrival->range.run = (struct run){.region = {&packed->theirs, &packed->in.region},
                                          .offset = {header->offset, header->offset},
                                          .size = header->size};
        walk_of_ranges(&arrival->walk, &arrival->range, 1);
        arrival->job = (struct job){.walk = &arrival->walk};
        job_start(bundle, &arrival->job);
        packed->announced++;
    }
    return true;
}

bool packed_hear(struct bundle *bundle, enum rdma_message kind, struct reader *message)
{
    if (kind == SAY_STAGING)
        return hear_staging(bundle, message);
    if (kind == SAY_FRAMES)
        return hear_frames(bundle, message);
    uint32_t count = get_u32(message);
    return reader_done(message) && bundle->packed->outflow &&
           outflow_release(bundle->packed->outflow, count);
}

static bool take(struct bundle *bundle, uint64_t *budget)
{
    struct packed *packed = bundle->packed;
    uint64_t before = packed->accepted;
    while (*budget && packed->accepted < packed->announced && !bundle->channel->failure.code) {
        const struct arrival *arrival = &packed->arrivals[packed->accepted % FLOW_FRAMES];
        const struct frame_header *header = &arrival->header;
        if (arrival->job.finished < header->size ||
            !inflow_accept(packed->inflow, header, &packed->in.staging, header->offset))
            break;
        packed->accepted++;
        *budget -= min_u64(*budget, header->size);
    }
    uint64_t count = inflow_reap(packed->inflow);
    if (count) {
        struct buffer message = {0};
        put_u8(&message, SAY_CREDIT);
        put_u32(&message, (uint32_t)count);
        bundle_say(bundle, &message);
        packed->credited += count;
    }
    return count || packed->accepted != before;
}

enum pace packed_progress(struct bundle *bundle, uint64_t budget)
{
    struct packed *packed = bundle->packed;
    if (!packed || !packed->inflow)
        return PACE_IDLE;
    uint64_t left = budget;
    bool worked = take(bundle, &left);
    /* Half is kept for pushes, or a steady stream of takes would starve them. */
    if (packed->outflow)
        worked |= push(bundle, max_u64(left, budget / 2));
    if (worked)
        return PACE_BUSY;
    bool active =
        inflow_active(packed->inflow) || (packed->outflow && outflow_active(packed->outflow));
    return active ? PACE_WAITING : PACE_IDLE;
}
