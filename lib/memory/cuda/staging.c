/* Pins a transport's staging, so that kernels pack straight into it and unpack straight out. */
#include "memory/cuda/gpu.h"

#include <stdlib.h>

struct pinning {
    struct gpu *gpu; /* whose context pinned it, for all of them */
    char *twin;      /* NULL if the staging itself is pinned */
};

static CUresult pin(struct cuda *cuda, struct staging *staging, struct pinning *pinning)
{
    const struct driver *driver = &cuda->driver;
    unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    CUresult status = driver->MemHostRegister(staging->base, staging->size, flags);
    if (status == CUDA_SUCCESS)
        return status;

    struct reason cause;
    driver_check(driver, status, "pin the staging", &cause);
    cuda_warn(cuda, "GPU frames take one more copy", &cause);
    return driver->MemHostAlloc((void **)&pinning->twin, staging->size,
                                CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
}

int staging_pin(struct cuda *cuda, struct gpu *gpu, struct staging *staging, CUdeviceptr *address,
                struct reason *reason)
{
    const struct driver *driver = &cuda->driver;
    if (!staging->memory_data) {
        struct pinning *pinning = calloc(1, sizeof(*pinning));
        if (!pinning)
            return refuse_memory(reason);
        pinning->gpu = gpu;
        CUresult status = pin(cuda, staging, pinning);
        if (status != CUDA_SUCCESS) {
            free(pinning);
            return driver_check(driver, status, "allocate pinned staging", reason);
        }
        staging->memory_data = pinning;
    }
    char *twin = staging_twin(staging);
    CUresult status = driver->MemHostGetDevicePointer(address, twin ? twin : staging->base, 0);
    return driver_check(driver, status, "map the staging on the GPU", reason);
}

char *staging_twin(const struct staging *staging)
{
    const struct pinning *pinning = staging->memory_data;
    return pinning ? pinning->twin : NULL;
}

void cuda_forget_staging(struct keeper *keeper, struct staging *staging)
{
    const struct driver *driver = &cuda_of(keeper)->driver;
    struct pinning *pinning = staging->memory_data;
    struct visit visit;
    if (driver_enter(driver, pinning->gpu->context, &visit) == CUDA_SUCCESS) {
        if (pinning->twin)
            driver->MemFreeHost(pinning->twin);
        else
            driver->MemHostUnregister(staging->base);
        driver_leave(driver, &visit);
    }
    free(pinning);
    staging->memory_data = NULL;
}
