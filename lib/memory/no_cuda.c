/* Takes the place of cuda/ in a build without it. No region is ever of this kind, so the entries
 * for one are left out. */
#include "base/text.h"
#include "memory/kind.h"

#include <stdlib.h>

static int absent(struct reason *reason, int code)
{
    return refuse(reason, code,
                  "this kvferry was built without CUDA; build it with -Dcuda=enabled");
}

static int absent_open(const struct memory_settings *settings, struct keeper **keeper,
                       struct reason *reason)
{
    *keeper = malloc(sizeof(**keeper));
    if (!*keeper)
        return refuse_memory(reason);
    (*keeper)->settings = *settings;
    return 0;
}

static void absent_close(struct keeper *keeper)
{
    free(keeper);
}

static int absent_adopt(struct keeper *keeper, struct region *region, struct reason *reason)
{
    (void)keeper, (void)region;
    return absent(reason, KVF_ERR_MISSING);
}

static int absent_import(struct keeper *keeper, struct region *region, struct reader *description,
                         const int *fds, size_t fd_count, struct reason *reason)
{
    (void)keeper, (void)region, (void)description, (void)fds, (void)fd_count;
    return absent(reason, KVF_ERR_MISSING);
}

static void absent_report(const struct keeper *keeper, struct buffer *json)
{
    (void)keeper, (void)json;
}

const struct memory_ops cuda_memory = {
    .open = absent_open,
    .close = absent_close,
    .adopt = absent_adopt,
    .import = absent_import,
    .report = absent_report,
};

bool cuda_reaches(struct keeper *keeper, const struct region *source, const struct region *target)
{
    (void)keeper, (void)source, (void)target;
    return false;
}

void cuda_forget_staging(struct keeper *keeper, struct staging *staging)
{
    (void)keeper, (void)staging;
}

bool cuda_needs_polling(const struct keeper *keeper)
{
    (void)keeper;
    return false;
}

/* A stream may still be filling pinned host memory, so it cannot be ignored. */
int cuda_fence_record(struct keeper *keeper, const kvf_options *options, struct fence **recorded,
                      struct reason *reason)
{
    (void)keeper, (void)options, (void)recorded;
    return absent(reason, KVF_ERR_INVALID);
}

int cuda_fence_poll(struct keeper *keeper, struct fence *fence, struct reason *reason)
{
    (void)keeper, (void)fence;
    return absent(reason, KVF_ERR_INVALID);
}

void cuda_fence_free(struct keeper *keeper, struct fence *fence)
{
    (void)keeper, (void)fence;
}

int cuda_flush(struct keeper *keeper, struct reason *reason)
{
    (void)keeper;
    return absent(reason, KVF_ERR_INVALID);
}

int cuda_dmabuf(struct keeper *keeper, const struct region *region, uint64_t *offset,
                struct reason *reason)
{
    (void)keeper, (void)region;
    *offset = 0;
    return absent(reason, KVF_ERR_MISSING);
}

void memory_explain_gpus(struct buffer *json, struct buffer *problems, struct buffer *places)
{
    (void)problems, (void)places;
    put_format(json, "{\"built\": false, \"driver\": null, \"peermem\": false, \"gpus\": []}");
}
