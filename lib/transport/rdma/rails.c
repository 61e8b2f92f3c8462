/* Which rails a bundle has. At first each port gets one. More are added if none of those works, or
 * if none joins the two ports that are nearest to a job's memory. */
#include "transport/rdma/rdma.h"

/* ---- The peer's ports ---- */

void rails_say_ports(struct bundle *bundle)
{
    const struct rdma *rdma = bundle->rdma;
    struct buffer message = {0};
    put_u8(&message, SAY_PORTS);
    put_u8(&message, (uint8_t)rdma->pair_count);
    put_u64(&message, packed_size(bundle));
    put_u32(&message, rdma->nics.port_count);
    for (uint32_t i = 0; i < rdma->nics.port_count; i++) {
        const struct port *port = &rdma->nics.ports[i];
        put_text(&message, port->name);
        put_u8(&message, (uint8_t)port->device->index);
        gid_encode(&port->address.gid, &message);
    }
    put_u64(&message, rdma->beacon.address);
    keys_encode(rdma->beacon.transport_data, &message);
    bundle_say(bundle, &message);
}

static bool decode_ports(struct peer_ports *peer, struct reader *message, struct reason *reason)
{
    uint32_t count = get_count(message, PORT_LIMIT, 1);
    for (uint32_t i = 0; i < count; i++) {
        get_text(message, peer->names[i], sizeof peer->names[i]);
        peer->devices[i] = get_u8(message);
        peer->gids[i] = gid_decode(message);
        peer->device_count = (uint32_t)max_u64(peer->device_count, peer->devices[i] + 1U);
    }
    peer->beacon = (struct region){.address = get_u64(message), .size = BEACON_SIZE};
    if (message->failed || peer->device_count > count ||
        keys_decode(message, peer->device_count, &peer->beacon, reason))
        return false;
    peer->count = count;
    return true;
}

/* ---- Adding rails ---- */

static struct rail *find_rail(struct bundle *bundle, struct port_pair ports)
{
    for (uint32_t i = 0; i < bundle->rail_count; i++)
        if (bundle->loads[i].ports.ours == ports.ours &&
            bundle->loads[i].ports.theirs == ports.theirs)
            return &bundle->rails[i];
    return NULL;
}

/* NULL if there are too many. */
static struct rail *find_or_add_rail(struct bundle *bundle, struct port_pair ports)
{
    struct rail *rail = find_rail(bundle, ports);
    if (rail || bundle->rail_count == RAIL_LIMIT)
        return rail;
    struct rail_load *load = &bundle->loads[bundle->rail_count];
    *load = (struct rail_load){.ports = ports, .batch_size = BATCH_SIZE};
    rail = &bundle->rails[bundle->rail_count++];
    *rail = (struct rail){.bundle = bundle, .load = load, .retry_delay = SECOND};
    list_init(&rail->preparing);
    channel_wake(bundle->channel);
    return rail;
}

static void add_pairs(struct bundle *bundle, struct affinity among)
{
    const struct nics *nics = &bundle->rdma->nics;
    struct gid ours[PORT_LIMIT];
    for (uint32_t i = 0; i < nics->port_count; i++)
        ours[i] = nics->ports[i].address.gid;
    among.ours &= (uint32_t)((UINT64_C(1) << nics->port_count) - 1);
    among.theirs &= (uint32_t)((UINT64_C(1) << bundle->peer.count) - 1);
    struct port_pair pairs[2 * PORT_LIMIT];
    size_t count = pair_ports(ours, among.ours, bundle->peer.gids, among.theirs, pairs);
    for (size_t i = 0; i < count; i++)
        find_or_add_rail(bundle, pairs[i]);
}

static void add_every_pair(struct bundle *bundle)
{
    for (uint32_t ours = 0; ours < bundle->rdma->nics.port_count; ours++)
        for (uint32_t theirs = 0; theirs < bundle->peer.count; theirs++)
            add_pairs(bundle, (struct affinity){UINT32_C(1) << ours, UINT32_C(1) << theirs});
    bundle->tried_all_pairs = true;
}

void rails_add_nearest(struct bundle *bundle, struct affinity affinity)
{
    if (!bundle->channel->dialled ||
        (bundle->served.ours == affinity.ours && bundle->served.theirs == affinity.theirs))
        return;
    bundle->served = affinity;
    for (uint32_t i = 0; i < bundle->rail_count; i++)
        if (affinity.ours >> bundle->loads[i].ports.ours &
            affinity.theirs >> bundle->loads[i].ports.theirs & 1)
            return;
    add_pairs(bundle, affinity);
}

bool rails_hear_ports(struct bundle *bundle, struct reader *message)
{
    uint32_t pair_count = get_u8(message);
    uint64_t staging_size = get_u64(message);
    struct reason reason = {0};
    if (bundle->peer.count || !pair_count || !decode_ports(&bundle->peer, message, &reason)) {
        if (reason.code == KVF_ERR_NO_MEMORY)
            channel_fail(bundle->channel, &reason);
        return false;
    }
    bundle->pair_count = (uint32_t)min_u64(pair_count, bundle->rdma->pair_count);
    if (bundle->channel->dialled)
        add_pairs(bundle, (struct affinity){UINT32_MAX, UINT32_MAX});
    if (bundle->channel->dialled && !bundle->rail_count) {
        char ours[GID_TEXT_SIZE];
        char theirs[GID_TEXT_SIZE];
        gid_format(&bundle->rdma->nics.ports[0].address.gid, ours);
        gid_format(&bundle->peer.gids[0], theirs);
        bundle_fail(bundle, KVF_ERR_TRANSPORT,
                    "the two sides' ports differ in link type, RoCE version or IP version (%s has "
                    "%s here, and %s has %s there); set `gid` or `devices`",
                    bundle->rdma->nics.ports[0].name, ours, bundle->peer.names[0], theirs);
    }
    return packed_agree(bundle, staging_size);
}

bool rails_hear(struct bundle *bundle, enum rdma_message kind, struct reader *message)
{
    if (kind == SAY_PORT_UP) {
        if (bundle->channel->dialled)
            rails_retry_now(bundle);
        return reader_done(message);
    }
    struct port_pair ports;
    ports.theirs = get_u8(message);
    ports.ours = get_u8(message);
    if (message->failed || ports.ours >= bundle->rdma->nics.port_count ||
        ports.theirs >= bundle->peer.count)
        return false;
    bool may_add = kind == SAY_RAIL_OFFER && !bundle->channel->dialled;
    struct rail *rail = may_add ? find_or_add_rail(bundle, ports) : find_rail(bundle, ports);
    return rail && rail_hear(rail, kind, message);
}

/* ---- Keeping them up ---- */

void rails_retry_now(struct bundle *bundle)
{
    bool any = false;
    for (struct rail *rail = bundle->rails; rail < bundle->rails + bundle->rail_count; rail++) {
        any |= rail->state != RAIL_UP;
        rail->retry_at = rail->retry_delay = 0;
    }
    if (any && !bundle->channel->dialled)
        channel_say(bundle->channel, &(uint8_t){SAY_PORT_UP}, 1);
    channel_wake(bundle->channel);
}

bool rails_are_fenced(const struct bundle *bundle)
{
    for (uint32_t i = 0; i < bundle->rail_count; i++)
        if (bundle->rails[i].awaits_down && !bundle->rails[i].owes_down)
            return false;
    return true;
}

/* One good rail is enough, but the first transfer should find the others there too. */
static void judge_readiness(struct bundle *bundle)
{
    uint64_t rail_timeout = bundle->rdma->settings.rail_timeout;
    uint32_t up = 0;
    uint32_t undecided = 0;
    for (const struct rail *rail = bundle->rails; rail < bundle->rails + bundle->rail_count;
         rail++) {
        up += rail->state == RAIL_UP;
        undecided += rail->state != RAIL_UP && !rail->has_failed;
    }
    if (up) {
        bundle->first_up_at = min_u64(bundle->first_up_at, bundle->now);
        bundle->channel->ready =
            !undecided || bundle_due(bundle, bundle->first_up_at + rail_timeout / 4);
    } else if (bundle->channel->dialled && bundle->rail_count) {
        if (!undecided && !bundle->tried_all_pairs)
            add_every_pair(bundle);
        else if (!undecided || (bundle->last_fault.code &&
                                bundle_due(bundle, bundle->opened_at + 2 * rail_timeout + SECOND)))
            bundle_fail(bundle, KVF_ERR_TRANSPORT, "no rail works; the last was %s",
                        bundle->last_fault.text);
    }
}

bool rails_progress(struct bundle *bundle)
{
    bool worked = false;
    for (struct rail *rail = bundle->rails; rail < bundle->rails + bundle->rail_count; rail++) {
        if (bundle->channel->failure.code)
            rail_stop(rail, 0, "the channel has failed");
        worked |= rail_progress(rail);
    }
    if (!bundle->channel->ready && !bundle->channel->failure.code) {
        uint32_t count = bundle->rail_count;
        bool tried_all_pairs = bundle->tried_all_pairs;
        judge_readiness(bundle);
        worked |= count != bundle->rail_count || tried_all_pairs != bundle->tried_all_pairs;
    }
    return worked;
}
