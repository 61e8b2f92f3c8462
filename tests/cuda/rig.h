/* lib/memory on its own, with no engine around it. */
#pragma once

#include "cuda/device.h"
#include "memory/memory.h"

struct rig {
    struct log log;
    struct poller poller;
    struct memory *memory;
    struct staging staging;
    struct reason reason;
};

#define MUST(rig, call)                                                                            \
    do {                                                                                           \
        if ((call) < 0)                                                                            \
            ck_abort_msg("%s: %s", #call, (rig)->reason.text);                                     \
    } while (0)

struct rig *rig_open(uint32_t gpu_share);
void rig_close(struct rig *rig);
void rig_adopt(struct rig *rig, struct region *region, char *base, uint64_t size);
void rig_wait(struct rig *rig, struct copy *copy);
/* Copies all of a walk at once, and gives the error, which is also in `reason`. */
int rig_copy(struct rig *rig, enum copy_kind kind, const struct walk *walk);
uint64_t rig_counter(struct rig *rig, const char *name);
/* Reads the log up to a line with these words. */
bool rig_logged(struct rig *rig, const char *words);
