/* GPU memory, through the driver's versioned symbols, so that it builds with no toolkit. */
#include "memory_cuda.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#define STREAM_NON_BLOCKING 1

/* Each gives 0 for success. A device address is passed as a pointer is. */
static struct {
    int (*init)(unsigned flags);
    int (*describe)(int error, const char **words);
    int (*get_device)(int *device, int ordinal);
    int (*retain)(void **context, int device);
    int (*set_current)(void *context);
    int (*create_stream)(void **stream, unsigned flags);
    int (*allocate)(void **address, size_t size);
    int (*release)(void *address);
    int (*copy)(void *to, const void *from, size_t size, void *stream);
    int (*wait)(void *stream);
} driver;

static void *stream;

static bool find(void *library, void *entry, const char *name)
{
    void *function = dlsym(library, name);
    memcpy(entry, &function, sizeof function);
    return function != NULL;
}

static const char *open_gpu(int ordinal)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        return "there is no CUDA driver (libcuda.so.1)";
    if (!find(library, &driver.init, "cuInit") ||
        !find(library, &driver.describe, "cuGetErrorString") ||
        !find(library, &driver.get_device, "cuDeviceGet") ||
        !find(library, &driver.retain, "cuDevicePrimaryCtxRetain") ||
        !find(library, &driver.set_current, "cuCtxSetCurrent") ||
        !find(library, &driver.create_stream, "cuStreamCreate") ||
        !find(library, &driver.allocate, "cuMemAlloc_v2") ||
        !find(library, &driver.release, "cuMemFree_v2") ||
        !find(library, &driver.copy, "cuMemcpyAsync") ||
        !find(library, &driver.wait, "cuStreamSynchronize"))
        return "the CUDA driver is too old";

    int device = 0, error = driver.init(0);
    void *context = NULL;
    error = error ? error : driver.get_device(&device, ordinal);
    error = error ? error : driver.retain(&context, device);
    error = error ? error : driver.set_current(context);
    error = error ? error : driver.create_stream(&stream, STREAM_NON_BLOCKING);
    if (!error)
        return NULL;
    static char why[256];
    const char *words = NULL;
    driver.describe(error, &words);
    snprintf(why, sizeof why, "GPU %d cannot be used: %s (CUDA error %d)", ordinal,
             words ? words : "no driver answers", error);
    return why;
}

static void *allocate(uint64_t size)
{
    void *address = NULL;
    return driver.allocate(&address, size) ? NULL : address;
}

static void release(void *address)
{
    driver.release(address);
}

bool cuda_copy_later(void *to, const void *from, uint64_t size)
{
    return !driver.copy(to, from, size, stream);
}

bool cuda_wait(void)
{
    return !driver.wait(stream);
}

static bool copy(void *to, const void *from, uint64_t size)
{
    return cuda_copy_later(to, from, size) && cuda_wait();
}

const struct bench_memory memory_cuda = {
    .name = "cuda", .open = open_gpu, .allocate = allocate, .release = release, .copy = copy};
