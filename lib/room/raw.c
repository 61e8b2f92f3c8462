/* The side that asks: raw reads and writes, and calls. */
#include "room/group.h"
#include "room/transfer.h"

#include <stdlib.h>

struct errand {
    struct transfer transfer;
    struct group *group;   /* NULL if both ends are in this process */
    struct member *member; /* likewise */
    bool is_call;
    enum side ours;
    struct walk_range *ranges; /* until a peer's region is found, its offset is the address */
    size_t count;
    struct buffer letter; /* a notice or a request, and then the reply */
    bool has_notice, needs_flush;
    enum { UNSTARTED, AWAITING_PUSH, MOVING, FINISHING } phase;
    bool move_ended, replied;
};

static struct errand *errand_of(struct transfer *transfer)
{
    return CONTAINER_OF(transfer, struct errand, transfer);
}

static enum side their_side(const struct errand *errand)
{
    return errand->ours == SOURCE ? TARGET : SOURCE;
}

static void errand_moved(struct core *core, struct lane *lane, uint64_t weight)
{
    (void)core;
    (void)weight;
    errand_of(lane->transfer)->move_ended = true;
}

static void drop_their_regions(struct core *core, struct lane *lane)
{
    struct errand *errand = errand_of(lane->transfer);
    for (size_t i = 0; errand->group && i < errand->count; i++)
        if (errand->ranges[i].run.region[their_side(errand)])
            peer_region_drop(core, lane->link, errand->ranges[i].run.region[their_side(errand)]);
}

static const struct lane_ops errand_lane_ops = {
    .size = sizeof(struct lane), .moved = errand_moved, .destroy = drop_their_regions};

static int start_task(struct core *core, struct lane *lane, enum move_kind kind, uint64_t number,
                      struct reason *reason)
{
    struct errand *errand = errand_of(lane->transfer);
    struct task *task = task_make(kind, number, 0);
    if (!task)
        return refuse_memory(reason);
    walk_of_ranges(&task->move.walk, errand->ranges, errand->count);
    errand->phase = MOVING;
    task_start(core, lane, task);
    return 0;
}

static struct region *their_region(const struct errand *errand, const struct link *link,
                                   const struct run *run)
{
    return region_index_find(&link->regions.index, run->offset[their_side(errand)], run->size,
                             errand->ours == SOURCE ? KVF_REGION_RAW_WRITE : KVF_REGION_RAW_READ);
}

/* Places every range in a region of the peer's that we can reach, or else changes nothing. */
static bool resolve(struct core *core, struct errand *errand, const struct link *link,
                    enum move_kind kind)
{
    enum side theirs = their_side(errand);
    const struct region *checked[2] = {NULL, NULL};
    for (size_t i = 0; i < errand->count; i++) {
        const struct run *run = &errand->ranges[i].run;
        const struct region *local = run->region[errand->ours];
        const struct region *remote = their_region(errand, link, run);
        if (!remote || ((local != checked[0] || remote != checked[1]) &&
                        !core->io->reaches(link->wire, kind, local, remote)))
            return false;
        checked[0] = local;
        checked[1] = remote;
    }
    for (size_t i = 0; i < errand->count; i++) {
        struct run *run = &errand->ranges[i].run;
        struct region *remote = their_region(errand, link, run);
        held(remote)->users++;
        run->region[theirs] = remote;
        run->offset[theirs] -= remote->address;
        errand->needs_flush |= kind == MOVE_WRITE && remote->kind == MEMORY_CUDA;
    }
    return true;
}

/* The peer checks the ranges and does its half of the copy. */
static int ask_peer(struct core *core, struct errand *errand, struct lane *lane,
                    struct reason *reason)
{
    struct link *link = lane->link;
    bool write = errand->ours == SOURCE;
    struct message message = {.type = MESSAGE_RAW, .id = lane->id};
    if (write && start_task(core, lane, MOVE_PUSH, link->pushes + 1, reason))
        return reason->code;
    if (write) {
        message.flags = RAW_IS_WRITE;
        message.number = ++link->pushes;
        errand->replied = false;
    } else {
        errand->phase = AWAITING_PUSH;
    }
    size_t begin = link_begin(core, link, &message);
    for (size_t i = 0; i < errand->count; i++) {
        put_u64(&link->outbox, errand->ranges[i].run.offset[their_side(errand)]);
        put_u64(&link->outbox, errand->ranges[i].run.size);
    }
    blob_end(&link->outbox, begin);
    return 0;
}

static int start(struct core *core, struct errand *errand, struct reason *reason)
{
    struct transfer *transfer = &errand->transfer;
    struct link *link = errand->member ? errand->member->link : core->local;
    struct lane *lane = lane_open(core, &errand_lane_ops, link, transfer->id, transfer);
    if (!lane)
        return refuse_memory(reason);
    enum move_kind kind = errand->ours == SOURCE ? MOVE_WRITE : MOVE_READ;
    transfer_advance(core, transfer, KVF_MOVING);
    errand->replied = true;
    if (!errand->count) {
        errand->phase = MOVING;
        errand->move_ended = true;
        return 0;
    }
    if (!errand->member || resolve(core, errand, link, kind))
        return start_task(core, lane, kind, 0, reason);
    return ask_peer(core, errand, lane, reason);
}

static void finish(struct core *core, struct errand *errand, struct lane *lane)
{
    errand->phase = FINISHING;
    if (!errand->is_call && !errand->has_notice && !errand->needs_flush)
        return;
    errand->replied = false;
    link_say(core, lane->link,
             &(struct message){.type = errand->is_call ? MESSAGE_CALL : MESSAGE_FINISH,
                               .id = lane->id,
                               .flags = errand->needs_flush ? FINISH_FLUSH : 0,
                               .body = reader_of(errand->letter.data, errand->letter.size)});
    buffer_free(&errand->letter);
}

static void errand_step(struct core *core, struct transfer *transfer)
{
    struct errand *errand = errand_of(transfer);
    struct reason reason;
    if (errand->phase == UNSTARTED) {
        if (errand->group && !group_admits(core, errand->group, errand->member, transfer))
            return;
        transfer_advance(core, transfer, KVF_WAITING);
        transfer_pass_fences(core, transfer);
        if (!list_empty(&transfer->fences))
            return;
        if (start(core, errand, &reason)) {
            transfer_fail(core, transfer, &reason);
            return;
        }
    }
    struct lane *lane = CONTAINER_OF(transfer->lanes.next, struct lane, node);
    if (errand->phase == MOVING && errand->move_ended && errand->replied)
        finish(core, errand, lane);
    if (errand->phase == FINISHING && errand->replied) {
        transfer_succeed(core, transfer);
        lane_end(core, lane, 0);
    }
}

int hear_pushing(struct core *core, struct link *link, const struct message *message,
                 struct reason *reason)
{
    if (link_expect_push(core, link, message->number, reason))
        return reason->code;
    struct lane *lane = lane_find(link, message->id, &errand_lane_ops);
    if (!lane || lane->transfer->ended)
        return 0;
    if (errand_of(lane->transfer)->phase != AWAITING_PUSH)
        return refuse_message(reason, message, "was not asked for");
    if (start_task(core, lane, MOVE_TAKE, message->number, reason))
        lane_fail(core, lane, reason);
    return 0;
}

int hear_reply(struct core *core, struct link *link, const struct message *message,
               struct reason *reason)
{
    struct lane *lane = lane_find(link, message->id, &errand_lane_ops);
    if (!lane || lane->transfer->ended)
        return 0;
    struct errand *errand = errand_of(lane->transfer);
    if (errand->replied || message->body.size > (errand->is_call ? KVF_MAX_CALL : 0))
        return refuse_message(reason, message, "was not asked for");
    errand->replied = true;
    put_bytes(&errand->letter, message->body.data, message->body.size);
    if (errand->letter.failed) {
        (void)refuse_memory(reason);
        lane_fail(core, lane, reason);
    }
    transfer_touch(core, lane->transfer);
    return 0;
}

static bool errand_abandon(struct core *core, struct transfer *transfer)
{
    LIST_EACH (struct lane, lane, &transfer->lanes, node) {
        if (!lane->ended && lane->link != core->local)
            link_say(core, lane->link, &(struct message){.type = MESSAGE_CANCEL, .id = lane->id});
        lane_end(core, lane, transfer->error.code);
    }
    return true;
}

static void errand_settle(struct core *core, struct transfer *transfer)
{
    struct errand *errand = errand_of(transfer);
    (void)core;
    for (size_t i = 0; i < errand->count; i++)
        held(errand->ranges[i].run.region[errand->ours])->users--;
    free(errand->ranges);
}

static void errand_destroy(struct core *core, struct transfer *transfer)
{
    (void)core;
    buffer_free(&errand_of(transfer)->letter);
    group_drop(errand_of(transfer)->group);
}

static const struct transfer_ops errand_ops = {
    .size = sizeof(struct errand),
    .step = errand_step,
    .abandon = errand_abandon,
    .settle = errand_settle,
    .destroy = errand_destroy,
};

/* `group` is NULL for this process. */
static struct errand *errand_make(struct core *core, struct group *group, uint32_t peer,
                                  struct reader letter, struct order *order)
{
    if (group && peer >= group->count) {
        reason_format(&order->reason, KVF_ERR_INVALID, "peer is %u, but the group has only %u",
                      peer, group->count);
        return NULL;
    }
    if (group && group_check_congestion(group, &order->reason))
        return NULL;
    struct transfer *transfer = transfer_make(core, &errand_ops, order);
    if (!transfer)
        return NULL;
    struct errand *errand = errand_of(transfer);
    if (group) {
        errand->group = group;
        errand->member = &group->members[peer];
        group->users++;
    }
    put_bytes(&errand->letter, letter.data, letter.size);
    if (!errand->letter.failed)
        return errand;
    (void)refuse_memory(&order->reason);
    transfer_discard(core, transfer);
    return NULL;
}

static struct region *anywhere(struct core *core, uint64_t address, uint64_t size)
{
    struct region *region = &core->anywhere.region;
    return address >= region->address && fits_in(address - region->address, size, region->size)
               ? region
               : NULL;
}

static int add_range(struct core *core, struct errand *errand, const kvf_range *range, size_t index,
                     struct order *order)
{
    uint64_t local = (uintptr_t)range->local;
    enum side theirs = their_side(errand);
    struct region *region = region_index_find(&core->regions.index, local, range->size, 0);
    if (!region && order->options.flags & KVF_PLAIN_MEMORY)
        region = anywhere(core, local, range->size);
    if (!region)
        return refuse(&order->reason, KVF_ERR_INVALID,
                      "range %zu: %" PRIu64 " bytes at local address 0x%" PRIx64
                      " do not lie in one registered region",
                      index, range->size, local);
    struct run run = {.size = range->size};
    run.region[errand->ours] = region;
    run.offset[errand->ours] = local - region->address;
    run.offset[theirs] = range->remote;
    if (!errand->group) {
        run.region[theirs] = anywhere(core, range->remote, range->size);
        run.offset[theirs] -= core->anywhere.region.address;
        if (!run.region[theirs])
            return refuse(&order->reason, KVF_ERR_INVALID,
                          "range %zu: 0x%" PRIx64 " is no address in this process", index,
                          range->remote);
    }
    held(region)->users++;
    errand->ranges[errand->count++].run = run;
    return 0;
}

static int add_ranges(struct core *core, struct errand *errand, const kvf_range *ranges,
                      size_t count, struct order *order)
{
    uint64_t total = 0;
    if (count && !(errand->ranges = malloc(count * sizeof *errand->ranges)))
        return refuse_memory(&order->reason);
    for (size_t i = 0; i < count; i++) {
        if (ranges[i].size && add_range(core, errand, &ranges[i], i, order))
            return order->reason.code;
        if (!checked_add(total, ranges[i].size, &total) || total > INT64_MAX)
            return refuse(&order->reason, KVF_ERR_LIMIT, "the ranges hold more than 2^63 bytes");
    }
    return 0;
}

int core_raw(struct core *core, enum move_kind kind, kvf_group group, uint32_t peer,
             const kvf_range *ranges, size_t count, struct order *order, kvf_transfer *transfer)
{
    const kvf_options *options = &order->options;
    if (count > KVF_MAX_RANGES)
        return refuse(&order->reason, KVF_ERR_LIMIT, "a batch may have at most %d ranges, not %zu",
                      KVF_MAX_RANGES, count);
    if (!group && options->notice_size)
        return refuse(&order->reason, KVF_ERR_INVALID, "a notice needs a peer, and group is 0");
    struct group *found = group ? group_find(core, group, &order->reason) : NULL;
    if (group && !found)
        return order->reason.code;
    struct errand *errand =
        errand_make(core, found, peer, reader_of(options->notice, options->notice_size), order);
    if (!errand)
        return order->reason.code;
    errand->ours = kind == MOVE_WRITE ? SOURCE : TARGET;
    errand->has_notice = options->notice_size;
    if (add_ranges(core, errand, ranges, count, order)) {
        transfer_discard(core, &errand->transfer);
        return order->reason.code;
    }
    return transfer_open(core, &errand->transfer, order, transfer);
}

int core_call(struct core *core, kvf_group group, uint32_t peer, const void *request, uint64_t size,
              struct order *order, kvf_transfer *transfer)
{
    struct group *found = group_find(core, group, &order->reason);
    struct errand *errand =
        found ? errand_make(core, found, peer, reader_of(request, size), order) : NULL;
    if (!errand)
        return order->reason.code;
    errand->is_call = true;
    return transfer_open(core, &errand->transfer, order, transfer);
}

int core_reply_get(struct core *core, kvf_transfer transfer, const void **reply, uint64_t *size,
                   struct reason *reason)
{
    struct transfer *found = transfer_find(core, transfer, reason);
    if (!found)
        return reason->code;
    if (found->ops != &errand_ops || !errand_of(found)->is_call || found->state != KVF_DONE)
        return refuse(reason, KVF_ERR_INVALID, "only a call that is DONE has a reply");
    *reply = errand_of(found)->letter.data;
    *size = errand_of(found)->letter.size;
    return 0;
}
