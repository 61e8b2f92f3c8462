/* How the two sides agree on what to do. It travels over kvferry too, so the key guards it: a
 * request is a notice, and its reply is a room. */
#pragma once

#include "options.h"

enum command { COMMAND_PREPARE = 1, COMMAND_RUN, COMMAND_QUIT };

struct request {
    char version[16];
    uint32_t command;
    uint32_t room; /* for the reply */
    struct settings settings;
    struct workload workload;
};

struct reply {
    char failure[KVF_MESSAGE_SIZE]; /* empty if all went well */
    uint16_t ports[MOST_RANKS];     /* PREPARE: where the ranks listen */
    double cpu_seconds;             /* RUN: spent on the timed transfers */
};

struct control {
    kvf_engine *engine;
    kvf_group sender;
    uint32_t rooms_used;
    struct reply reply; /* registered with the engine */
};

/* A control must be closed even if one of these two fails. */
bool control_listen(struct control *control, const struct options *options, const char *address);
bool control_connect(struct control *control, const struct options *options, const char *address);
void control_close(struct control *control);

/* The receiver's end. The reply arrives in `control->reply`. */
bool control_request(struct control *control, struct request request);
bool control_await_reply(struct control *control);
/* Lets the sender go, if it is still there. Leaves failure() as it is. */
void control_quit(struct control *control);

/* The sender's end. `request->command` is 0 if none has come in time. */
bool control_read(struct control *control, double timeout, struct request *request);
bool control_reply(struct control *control, const struct request *request);

/* `address` with another port. */
#define ADDRESS_SIZE 320
void address_with_port(char result[ADDRESS_SIZE], const char *address, uint16_t port);
