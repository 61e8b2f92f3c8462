/* Copies that touch a GPU. Each goes into the GPUs' streams in batches, usually just one, as they
 * have room, and ends with its last batch. Nothing here waits for a GPU unless a call has failed.
 */
#include "memory/cuda/gpu.h"

#include <string.h>

#define RUN_BATCH 256
/* The driver blocks its caller once about a thousand calls are queued. */
#define CALL_BATCHES 3
/* The CPU's part of a mixed copy is done this much at a time. */
#define HOST_SLICE (1 * MIB)

static void fail(struct cuda *cuda, struct copy *copy, const struct reason *reason)
{
    cuda->counters.errors++;
    if (copy->error->code == 0)
        *copy->error = *reason;
    copy->issued = copy->size;
}

/* Where the copy's next byte lies in its staging. */
static uint64_t staging_offset(const struct copy *copy)
{
    return copy->staging_offset + copy->issued;
}

/* ---- Batches ---- */

static bool has_room(const struct gpu *gpu, bool for_kernel)
{
    uint64_t batches = gpu->batches_begun - gpu->batches_ended;
    if (!for_kernel)
        return batches < CALL_BATCHES;
    return batches < GPU_BATCHES && gpu->tables_begun - gpu->tables_ended < GPU_TABLES;
}

/* Fills the twin of the staging, if there is one, with the copy's next bytes. */
static void prepare_twin(const struct copy *copy, uint64_t size)
{
    char *twin = copy->kind == COPY_SCATTER ? staging_twin(copy->staging) : NULL;
    if (twin)
        memcpy(twin + staging_offset(copy), copy->staging->base + staging_offset(copy), size);
}

/* Marks the end of what was just put in the stream: the copy's next `size` bytes. */
static CUresult batch_begin(struct gpu *gpu, struct copy *copy, uint64_t size, bool has_table)
{
    struct batch *batch = &gpu->batches[gpu->batches_begun % GPU_BATCHES];
    CUresult status = gpu->driver->EventRecord(batch->ended, gpu->stream);
    if (status != CUDA_SUCCESS)
        return status;
    *batch = (struct batch){copy, batch->ended, staging_offset(copy), size, has_table};
    gpu->batches_begun++;
    gpu->tables_begun += has_table;
    copy->pending++;
    copy->issued += size;
    return CUDA_SUCCESS;
}

static void batch_end(struct cuda *cuda, struct gpu *gpu, CUresult status)
{
    const struct batch *batch = &gpu->batches[gpu->batches_ended++ % GPU_BATCHES];
    struct copy *copy = batch->copy;
    gpu->tables_ended += batch->has_table;
    copy->pending--;
    struct reason reason;
    if (driver_check(gpu->driver, status, "copy on the GPU", &reason) < 0) {
        fail(cuda, copy, &reason);
        return;
    }
    cuda->counters.bytes += batch->size;
    const char *twin = copy->kind == COPY_GATHER ? staging_twin(copy->staging) : NULL;
    if (twin)
        memcpy(copy->staging->base + batch->staging_offset, twin + batch->staging_offset,
               batch->size);
}

static void reap(struct cuda *cuda, struct gpu *gpu)
{
    const struct driver *driver = gpu->driver;
    if (gpu->batches_ended == gpu->batches_begun)
        return;
    struct visit visit;
    CUresult entered = driver_enter(driver, gpu->context, &visit);
    while (gpu->batches_ended < gpu->batches_begun) {
        CUresult status = entered;
        if (status == CUDA_SUCCESS)
            status = driver->EventQuery(gpu->batches[gpu->batches_ended % GPU_BATCHES].ended);
        if (status == CUDA_ERROR_NOT_READY)
            break;
        /* Only some errors mean that the kernels are dead, and the pages are about to be free. */
        if (status != CUDA_SUCCESS)
            driver->StreamSynchronize(gpu->stream);
        batch_end(cuda, gpu, status);
    }
    if (entered == CUDA_SUCCESS)
        driver_leave(driver, &visit);
}

/* ---- The three ways to copy a piece ---- */

/* The GPU of ours that a piece touches, the target's if there are two, or NULL. */
static struct gpu *gpu_of(const struct piece *piece)
{
    for (int side = TARGET; side >= SOURCE; side--) {
        const struct region *region = piece->region[side];
        if (region && region->kind == MEMORY_CUDA)
            return ((const struct cuda_region *)region->memory_data)->gpu;
    }
    return NULL;
}

static bool is_host(const struct region *region)
{
    return !region || region->kind == MEMORY_HOST;
}

/* Whether the kernel can copy a piece on this GPU, and if so where its regions begin. */
static bool kernel_reaches(const struct gpu *gpu, const struct piece *piece, uint64_t base[2])
{
    bool reaches = gpu->kernel != NULL;
    for (int side = 0; side < 2; side++) {
        base[side] = piece->region[side] ? region_on_gpu(piece->region[side], gpu) : 0;
        reaches &= base[side] || !piece->region[side];
    }
    return reaches;
}

/* Takes as many pieces as one launch can. */
static CUresult copy_by_kernel(struct cuda *cuda, struct gpu *gpu, struct copy *copy,
                               struct piece *piece, CUdeviceptr staging)
{
    const struct driver *driver = gpu->driver;
    struct launch *launch = &gpu->draft.launch;
    uint64_t base[2];
    draft_begin(&gpu->draft, piece, staging ? staging + staging_offset(copy) : 0);
    while (kernel_reaches(gpu, piece, base) && draft_add(&gpu->draft, piece, base))
        if (!piece_next(piece))
            break;
    uint64_t table_size = draft_end(&gpu->draft);
    prepare_twin(copy, launch->size);

    CUresult status = CUDA_SUCCESS;
    if (table_size <= sizeof(launch->small_table)) {
        draft_write_table(&gpu->draft, launch->small_table);
    } else {
        uint64_t slot = gpu->tables_begun % GPU_TABLES * TABLE_SIZE;
        draft_write_table(&gpu->draft, gpu->host_tables + slot);
        launch->table = gpu->device_tables + slot;
        status = driver->MemcpyAsync(launch->table, device_address(gpu->host_tables + slot),
                                     table_size, gpu->stream);
    }
    uint64_t threads = divide_up(launch->size, launch_cell_size(launch)) << launch->team_shift;
    unsigned blocks = (unsigned)min_u64(divide_up(threads, KERNEL_THREADS), gpu->blocks);
    void *arguments[] = {launch};
    if (status == CUDA_SUCCESS)
        status = driver->LaunchKernel(gpu->kernel, blocks, 1, 1, KERNEL_THREADS, 1, 1, 0,
                                      gpu->stream, arguments, NULL);
    if (status != CUDA_SUCCESS)
        return status;
    cuda->counters.kernel_launches++;
    return batch_begin(gpu, copy, launch->size, launch->table != 0);
}

/* Where one side of a run lies, for the CPU or a copy call. `staged` is its place in a staging. */
static char *run_address(const struct gpu *gpu, const struct run *run, int side, char *staged)
{
    const struct region *region = run->region[side];
    if (!region)
        return staged;
    if (is_host(region) || !((const struct cuda_region *)region->memory_data)->import)
        return region->base + run->offset[side];
    CUdeviceptr base = region_on_gpu(region, gpu);
    return base ? device_pointer(base + run->offset[side]) : NULL;
}

static CUresult copy_by_calls(struct cuda *cuda, struct gpu *gpu, struct copy *copy,
                              const struct piece *piece)
{
    struct run runs[RUN_BATCH];
    uint64_t position = piece->begin, done = 0;
    size_t count = walk_runs(copy->walk, piece->sides, &position, piece->end, runs, RUN_BATCH);
    prepare_twin(copy, position - piece->begin);
    char *staging = NULL;
    if (copy->kind != COPY_DIRECT)
        staging = staging_twin(copy->staging) ? staging_twin(copy->staging) : copy->staging->base;
    for (size_t i = 0; i < count; done += runs[i++].size) {
        char *staged = staging ? staging + staging_offset(copy) + done : NULL;
        CUresult status = gpu->driver->MemcpyAsync(
            device_address(run_address(gpu, &runs[i], TARGET, staged)),
            device_address(run_address(gpu, &runs[i], SOURCE, staged)), runs[i].size, gpu->stream);
        if (status != CUDA_SUCCESS)
            return status;
        cuda->counters.copy_calls++;
    }
    return batch_begin(gpu, copy, done, false);
}

/* Returns how many bytes it copied. */
static uint64_t copy_by_cpu(struct copy *copy, const struct piece *piece)
{
    struct run runs[RUN_BATCH];
    uint64_t position = piece->begin, end = min_u64(piece->end, position + HOST_SLICE);
    size_t count = walk_runs(copy->walk, piece->sides, &position, end, runs, RUN_BATCH);
    for (size_t i = 0; i < count; copy->issued += runs[i++].size) {
        char *at[2];
        for (int side = 0; side < 2; side++)
            at[side] = runs[i].region[side] ? runs[i].region[side]->base + runs[i].offset[side]
                                            : copy->staging->base + staging_offset(copy);
        memmove(at[TARGET], at[SOURCE], runs[i].size);
    }
    return position - piece->begin;
}

/* ---- Copies ---- */

static int issue_batch(struct cuda *cuda, struct gpu *gpu, struct copy *copy, struct piece *piece,
                       bool by_kernel, struct reason *reason)
{
    const struct driver *driver = gpu->driver;
    struct visit visit;
    CUresult status = driver_enter(driver, gpu->context, &visit);
    if (status != CUDA_SUCCESS)
        return driver_check(driver, status, "use the GPU's context", reason);
    CUdeviceptr staging = 0;
    int result =
        copy->kind == COPY_DIRECT ? 0 : staging_pin(cuda, gpu, copy->staging, &staging, reason);
    if (result == 0) {
        status = by_kernel ? copy_by_kernel(cuda, gpu, copy, piece, staging)
                           : copy_by_calls(cuda, gpu, copy, piece);
        /* Part of it may be in the stream, with no event to tell when it ends. */
        if (status != CUDA_SUCCESS)
            driver->StreamSynchronize(gpu->stream);
        result = driver_check(driver, status, "start a copy on the GPU", reason);
    }
    driver_leave(driver, &visit);
    return result;
}

/* Issues what it can of a copy. Returns false if the rest must wait. */
static bool issue(struct cuda *cuda, struct copy *copy, uint64_t *host_bytes)
{
    if (copy->error->code != 0) /* its move has failed, so the rest is of no use */
        copy->issued = copy->size;
    while (copy->issued < copy->size) {
        struct piece piece =
            piece_first(copy->walk, copy_sides(copy), copy->position + copy->issued,
                        copy->position + copy->size);
        if (is_host(piece.region[SOURCE]) && is_host(piece.region[TARGET])) {
            if (*host_bytes >= HOST_SLICE)
                return false;
            *host_bytes += copy_by_cpu(copy, &piece);
            continue;
        }
        struct reason reason;
        struct gpu *gpu = gpu_of(&piece);
        if (!gpu) {
            reason_format(&reason, KVF_ERR_DEVICE, "a peer's GPU region was copied unmapped");
            fail(cuda, copy, &reason);
            break;
        }
        uint64_t base[2];
        bool by_kernel = kernel_reaches(gpu, &piece, base);
        if (!has_room(gpu, by_kernel))
            return false;
        if (issue_batch(cuda, gpu, copy, &piece, by_kernel, &reason) < 0)
            fail(cuda, copy, &reason);
    }
    return true;
}

/* First come, first served, so that a poll costs the same however many copies wait. */
static void issue_waiting(struct cuda *cuda)
{
    uint64_t host_bytes = 0;
    LIST_EACH (struct copy, copy, &cuda->waiting, node) {
        if (!issue(cuda, copy, &host_bytes))
            return;
        list_remove(&copy->node);
    }
}

void cuda_copy_start(struct keeper *keeper, struct copy *copy)
{
    struct cuda *cuda = cuda_of(keeper);
    copy->pending = 0;
    copy->issued = 0;
    copy->data = cuda; /* until its end is told */
    cuda->running++;
    list_append(&cuda->waiting, &copy->node);
    issue_waiting(cuda);
}

static bool is_over(const struct copy *copy)
{
    return copy->pending == 0 && list_empty(&copy->node);
}

bool cuda_copy_ended(struct keeper *keeper, struct copy *copy)
{
    struct cuda *cuda = cuda_of(keeper);
    if (!is_over(copy)) {
        for (uint32_t i = 0; i < cuda->gpu_count; i++)
            reap(cuda, cuda->gpus[i]);
        issue_waiting(cuda);
        if (!is_over(copy))
            return false;
    }
    if (copy->data)
        cuda->running--;
    copy->data = NULL;
    return true;
}

uint64_t cuda_direct_size(struct keeper *keeper, const struct walk *walk)
{
    (void)keeper;
    return walk->bytes;
}

bool cuda_needs_polling(const struct keeper *keeper)
{
    return ((const struct cuda *)keeper)->running > 0;
}
