/* A link is one connection to one incarnation of a peer. The side that dialled it receives and
 * makes requests; the side that accepted it sends and serves. A link that is down stays down. */
#pragma once

#include "room/state.h"

/* What a receiver has concluded about our layout. */
struct terms {
    uint32_t users;
    uint64_t generation; /* of the layout of ours that was judged */
    kvf_layout *theirs;
    struct reason rejection;
    struct plan *plan;   /* NULL if rejected, or if that layout had been replaced already */
    struct buffer pools; /* the names, each with its NUL, that any rank of our side publishes */
};

struct link {
    struct list node;    /* in the core's links, or dead links */
    struct list speaker; /* while the outbox has news */
    uint64_t id;
    void *wire;
    enum { LINK_OPENING, LINK_UP, LINK_DOWN } phase;
    bool dialled, congested;
    char name[PEER_NAME_SIZE];
    const char *transport;
    uint64_t incarnation;
    struct tally *tally;
    struct buffer outbox;

    uint64_t heard_at, pinged_at; /* pinged_at is NEVER unless a heartbeat is unanswered */
    uint64_t pushes, peer_pushes; /* the latest number in each direction */
    struct map lanes;
    uint32_t lane_count; /* ended ones that still have moves too */
    struct shared_regions regions;

    struct member *member; /* dialled: its place in a group, until it is down */

    struct terms *terms;     /* accepted: the latest verdict */
    struct letter *farewell; /* accepted: tells the application that this caller has gone */
};

struct link *link_make(struct core *core, bool dialled);
void link_free(struct core *core, struct link *link);

void link_say(struct core *core, struct link *link, const struct message *message);
/* The same, with more of the body to be written to the outbox before blob_end(). */
size_t link_begin(struct core *core, struct link *link, const struct message *message);
void link_say_failed(struct core *core, struct link *link, uint64_t id,
                     const struct reason *reason);

/* Takes the number of a push that the peer has announced. */
int link_expect_push(struct core *core, struct link *link, uint64_t number, struct reason *reason);

/* Tells the peers that dialled us of changes to the regions and the layout. */
void links_announce(struct core *core);
void links_sweep(struct core *core);
/* Frees the links that are down and have no lanes left. */
void links_bury(struct core *core);

/* Handlers give an error only for what breaks the link. */
typedef int hear_function(struct core *core, struct link *link, const struct message *message,
                          struct reason *reason);

hear_function hear_share, hear_unshare, hear_released; /* regions.c */
hear_function hear_layout, hear_pong;                  /* group.c */
hear_function hear_verdict;                            /* terms.c */
hear_function hear_claim, hear_withdraw, hear_taken;   /* claim.c */
hear_function hear_move, hear_confirm, hear_again;     /* recv.c */
hear_function hear_pushing, hear_reply;                /* raw.c */
hear_function hear_raw, hear_cancel;                   /* serve.c */
hear_function hear_finish, hear_call;                  /* letters.c */
hear_function hear_fail;                               /* lane.c */

#define refuse_message(reason, message, what)                                                      \
    refuse(reason, KVF_ERR_PROTOCOL, "a %s message %s", message_name((message)->type), what)

void terms_drop(struct terms *terms);
/* Whether a list of names such as `pools` has this one. */
bool names_have(const struct buffer *names, const char *name);

void letters_send_replies(struct core *core);
void letters_lose_link(struct core *core, struct link *link);
void letters_free(struct core *core);
