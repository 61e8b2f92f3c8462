/* What the files of the RDMA transport share.
 *
 * A rail joins one of our ports to one of the peer's, and a bundle is the rails of one channel.
 * A job is a walk that the NICs carry out: a direct move, or the fetch of one packed frame. */
#pragma once

#include "transport/rdma/balance.h"
#include "transport/rdma/errands.h"
#include "transport/rdma/pin.h"
#include "transport/transport.h"

/* Two packets of the largest size, since a switch with a small MTU drops only those. */
#define BEACON_SIZE (8 * KIB)

struct device_watch {
    struct watch events, completions;
    struct rdma *rdma;
    struct device *device;
};

struct rdma {
    struct transport base;
    struct nics nics;
    char *gid_setting;
    struct queue_settings settings;
    uint32_t pair_count;
    struct region beacon; /* what a peer's probes read, and where ours land */
    struct errands errands;
    struct watch errand_bell;
    struct device_watch watches[PORT_LIMIT];
    struct list bundles;
    struct list preparing; /* rails whose queues are on an errand */
    struct batch batch;    /* being built */

    struct {
        uint64_t requests, signalled, requests_repeated, rail_failures;
        uint64_t bytes[PORT_LIMIT], rails_up[PORT_LIMIT];
    } counters;
};

/* The first byte of what a channel says. docs/rdma.md has the fields. */
enum rdma_message {
    SAY_PORTS = 1,
    SAY_RAIL_OFFER,
    SAY_RAIL_ANSWER,
    SAY_RAIL_PROVEN,
    SAY_RAIL_DOWN,
    SAY_PORT_UP,
    SAY_STAGING,
    SAY_FRAMES,
    SAY_CREDIT,
};

enum rail_state {
    RAIL_DOWN,
    RAIL_PREPARING, /* its queues are on an errand */
    RAIL_WAITING,   /* for the peer's answer, or its proof */
    RAIL_PROVING,
    RAIL_UP,
    RAIL_DRAINING, /* halted, but the NIC may still touch memory */
};

struct rail {
    struct bundle *bundle;
    struct rail_load *load;
    enum rail_state state;
    struct queues *queues; /* NULL while it is down */
    struct list preparing;
    /* Each side says "down" once for each offer, and only then may the next be made. */
    bool owes_down, awaits_down;
    bool has_worked, has_failed;
    uint64_t progress_at; /* the latest sign of life, or when it began to drain */
    uint64_t retry_at, retry_delay;
};

/* Bytes of a walk that were posted and did not move. */
struct gap {
    uint64_t position, size;
};

struct job {
    struct list node;  /* queued, or stopping */
    struct move *move; /* NULL for a frame */
    const struct walk *walk;
    bool write, stopped;
    struct affinity affinity;
    uint64_t position;   /* of the first byte that has never been posted */
    struct buffer again; /* gaps that a rail left */
    uint64_t finished;   /* bytes */
    uint32_t pending;    /* slots */
    uint64_t stopped_at;
};

struct peer_ports {
    uint32_t count, device_count;
    struct gid gids[PORT_LIMIT];
    uint8_t devices[PORT_LIMIT];
    char names[PORT_LIMIT][IBV_SYSFS_NAME_MAX + 4];
    struct region beacon;
};

struct bundle {
    struct rdma *rdma;
    struct channel *channel;
    struct list node;
    uint64_t now;
    struct peer_ports peer; /* none until it has told them */
    uint32_t pair_count;

    struct rail rails[RAIL_LIMIT];
    struct rail_load loads[RAIL_LIMIT];
    uint32_t rail_count, turn;
    bool tried_all_pairs;
    uint64_t opened_at, first_up_at;
    struct affinity served; /* the latest for which rails were added */
    struct reason last_fault;

    struct list queue, stopping; /* jobs */
    uint64_t queued;             /* bytes in them that are not posted */
    uint64_t job_count, progress_at;

    struct packed *packed;
};

static inline void bundle_wake_at(struct bundle *bundle, uint64_t time)
{
    bundle->channel->wake_at = min_u64(bundle->channel->wake_at, time);
}

/* Whether the time has come. If not, progress() will run when it does. */
static inline bool bundle_due(struct bundle *bundle, uint64_t time)
{
    if (bundle->now < time)
        bundle_wake_at(bundle, time);
    return bundle->now >= time;
}

static inline struct port *rail_port(const struct rail *rail)
{
    return &rail->bundle->rdma->nics.ports[rail->load->ports.ours];
}

/* rdma.c */
void bundle_say(struct bundle *bundle, struct buffer *message); /* and frees it */
void bundle_fail(struct bundle *bundle, int code, const char *format, ...) PRINTF_LIKE(3, 4);

/* events.c: what the devices report. */
int events_start(struct rdma *rdma, struct reason *reason);
void events_stop(struct rdma *rdma);

/* rails.c: which rails a bundle has. The hear functions here and below return false for nonsense.
 */
void rails_say_ports(struct bundle *bundle);
bool rails_hear_ports(struct bundle *bundle, struct reader *message);
bool rails_hear(struct bundle *bundle, enum rdma_message kind, struct reader *message);
void rails_add_nearest(struct bundle *bundle, struct affinity affinity);
void rails_retry_now(struct bundle *bundle);
bool rails_progress(struct bundle *bundle);
/* Whether the peer has halted its end of every rail that we have, so that no old WRITE can land. */
bool rails_are_fenced(const struct bundle *bundle);

/* rail.c: the life of one. */
void gid_encode(const struct gid *gid, struct buffer *message);
struct gid gid_decode(struct reader *message);
bool rail_hear(struct rail *rail, enum rdma_message kind, struct reader *message);
bool rail_progress(struct rail *rail);
/* Posts the transport's batch, whose slots the caller has filled in. Returns how many went. */
uint32_t rail_post(struct rail *rail, struct queue_pair *pair);
/* Where a probe's bytes land. */
struct ibv_sge rail_probe_piece(const struct rail *rail, uint32_t size);
bool rail_is_busy(const struct rail *rail);
/* Arms it to wake the channel. Returns false if there is work already. */
bool rail_rest(struct rail *rail);
/* Takes it down until it has been connected anew. A code of 0 means that it is not at fault. */
void rail_stop(struct rail *rail, int code, const char *format, ...) PRINTF_LIKE(3, 4);
void rail_close(struct rail *rail);

/* jobs.c: posting, fairly, and again after a failure. */
void job_start(struct bundle *bundle, struct job *job);
/* Posts no more of it, and ends it once the NICs have let go of its memory. */
void job_stop(struct bundle *bundle, struct job *job);
/* A slot of the job has come free, with its bytes moved or not. This may free the job. */
void job_settle(struct bundle *bundle, const struct slot *slot, bool moved);
/* The NIC refused a request of this job, and would on any rail. */
void job_blame(struct bundle *bundle, struct job *job, const struct reason *reason);
bool jobs_progress(struct bundle *bundle);

/* packed.c: frames through staging. */
int packed_open(struct bundle *bundle, struct reason *reason);
void packed_close(struct bundle *bundle);
uint64_t packed_size(const struct bundle *bundle);
bool packed_agree(struct bundle *bundle, uint64_t their_size);
bool packed_hear(struct bundle *bundle, enum rdma_message kind, struct reader *message);
void packed_move(struct bundle *bundle, struct move *move);
void packed_cancel(struct bundle *bundle, struct move *move);
enum pace packed_progress(struct bundle *bundle, uint64_t budget);
