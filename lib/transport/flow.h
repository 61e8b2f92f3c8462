/* Packed moves, for every transport: pushes are cut into frames and gathered into a ring of
 * staging, and frames are checked and scattered into takes. Checksums and encryption happen here.
 * The transport only carries each frame's header and bytes across, in order. */
#pragma once

#include "transport/transport.h"

#define FRAME_SIZE_LIMIT (1 * MIB)
#define FLOW_FRAMES 256 /* in flight in one direction */

/* Crosses the wire as it lies in memory. */
struct frame_header {
    uint64_t number;   /* of the move */
    uint64_t position; /* in its walk */
    uint32_t size;
    uint32_t offset;  /* where the bytes lie in the sender's staging */
    uint8_t seal[24]; /* the checksum or authentication tag, if the channel has one */
};

struct outflow;
struct inflow;

/* The staging is the transport's, at least 64 KiB, and outlives the flow. NULL: out of memory. */
struct outflow *outflow_open(struct channel *channel, struct staging *staging);
void outflow_close(struct outflow *flow);
void outflow_add(struct outflow *flow, struct move *push);
void outflow_cancel(struct outflow *flow, struct move *push);
/* Starts gathers, in turn among the pushes, while there is room and budget, and ends the pushes
 * whose gathers are over. Takes what it copies from *budget. Returns whether it did anything. */
bool outflow_progress(struct outflow *flow, uint64_t *budget);
/* Gives the next frame that is ready to cross, once. Its bytes stay until they are released. */
bool outflow_next(struct outflow *flow, struct frame_header *header);
/* Frees the oldest `count` frames that were given. Returns false if there are not so many. */
bool outflow_release(struct outflow *flow, uint64_t count);
/* Whether it holds a push or a frame. */
bool outflow_active(const struct outflow *flow);

struct inflow *inflow_open(struct channel *channel);
void inflow_close(struct inflow *flow);
void inflow_add(struct inflow *flow, struct move *take);
void inflow_cancel(struct inflow *flow, struct move *take);
/* Starts to scatter a frame whose bytes lie at `offset` in `staging`. The header is a peer's:
 * nonsense fails the channel. Returns false if the frame must be offered again later. */
bool inflow_accept(struct inflow *flow, const struct frame_header *header, struct staging *staging,
                   uint64_t offset);
/* Ends the takes that are over, and returns how many more accepted frames, oldest first, no longer
 * need their bytes. */
uint64_t inflow_reap(struct inflow *flow);
/* Whether it holds a take or a frame. */
bool inflow_active(const struct inflow *flow);
