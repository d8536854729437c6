/* Which GPUs the process sees, and what they are. */
#include "driver.h"

static struct device devices[MAX_GPUS];
static int device_count;

static int fastest_first(const void *left, const void *right) {
    const struct gpu *a = *(struct gpu *const *)left, *b = *(struct gpu *const *)right;
    return a->speed != b->speed ? b->speed - a->speed : a - b;
}

/* The one GPU that an ordinal or the start of a UUID names, or NULL. */
static struct gpu *named(const char *name, struct gpu **usable, int count) {
    char *end;
    long ordinal = strtol(name, &end, 10);
    if (end != name) return ordinal >= 0 && ordinal < count ? usable[ordinal] : NULL;
    struct gpu *found = NULL;
    for (int at = 0; at < count; at++) {
        if (strncmp(usable[at]->uuid, name, strlen(name))) continue;
        if (found) return NULL;
        found = usable[at];
    }
    return found;
}

static bool add_device(const struct gpu *gpu) {
    for (int at = 0; at < device_count; at++)
        if (!strcmp(devices[at].gpu.uuid, gpu->uuid)) return false;
    devices[device_count] = (struct device){device_count, *gpu};
    device_count++;
    return true;
}

CUresult find_devices(void) {
    WITH_MACHINE;
    if (!machine || machine->cuda_is_broken) return CUDA_ERROR_NO_DEVICE;
    struct gpu *usable[MAX_GPUS];
    int count = 0;
    for (struct gpu *gpu = machine->gpus; gpu < machine->gpus + machine->gpu_count; gpu++)
        if (!gpu->forbidden && (gpu->is_instance || !gpu->mig_mode)) usable[count++] = gpu;
    const char *order = getenv("CUDA_DEVICE_ORDER"), *listed = getenv("CUDA_VISIBLE_DEVICES");
    if (!order || strcmp(order, "PCI_BUS_ID")) qsort(usable, count, sizeof *usable, fastest_first);
    if (listed) {
        /* The list ends at the first entry that names no further GPU. */
        char *rest = strdupa(listed), *name;
        struct gpu *gpu;
        while ((name = strtok_r(NULL, ", ", &rest)) && (gpu = named(name, usable, count)) && add_device(gpu)) continue;
    } else {
        for (int at = 0; at < count; at++) add_device(usable[at]);
    }
    return device_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult find_device(int ordinal, struct device **device) {
    if (ordinal < 0 || ordinal >= device_count) return CUDA_ERROR_INVALID_DEVICE;
    *device = &devices[ordinal];
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER;
    *count = device_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *handle, int ordinal) {
    ENTER_DEVICE(ordinal);
    *handle = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice ordinal) {
    ENTER_DEVICE(ordinal);
    snprintf(name, room, "%s", device->gpu.model);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice ordinal) {
    ENTER_DEVICE(ordinal);
    const char *digits = device->gpu.uuid + strlen("GPU");
    for (size_t at = 0; at < sizeof uuid->bytes; at++, digits += 2) {
        digits += *digits == '-';
        sscanf(digits, "%2hhx", (unsigned char *)&uuid->bytes[at]);
    }
    return CUDA_SUCCESS;
}
ALSO_AS(cuDeviceGetUuid, cuDeviceGetUuid_v2);

CUresult cuDeviceGetPCIBusId(char *id, int room, CUdevice ordinal) {
    ENTER_DEVICE(ordinal);
    snprintf(id, room, "0000:%02X:00.0", FIRST_BUS + (int)device->gpu.card);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice ordinal) {
    ENTER_DEVICE(ordinal);
    *bytes = device->gpu.total_bytes;
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice ordinal, CUdevice peer) {
    ENTER_DEVICE(ordinal);
    *can = 0;
    return CUDA_SUCCESS;
}

#define IS(name) [CU_DEVICE_ATTRIBUTE_##name]

/* Roughly an H100's. Whatever is left out is zero. */
static const int attributes[CU_DEVICE_ATTRIBUTE_MAX] = {
    IS(COMPUTE_CAPABILITY_MAJOR) = CAPABILITY_MAJOR,
    IS(COMPUTE_CAPABILITY_MINOR) = CAPABILITY_MINOR,
    IS(MULTIPROCESSOR_COUNT) = 132,
    IS(WARP_SIZE) = 32,
    IS(MAX_THREADS_PER_BLOCK) = 1024,
    IS(MAX_THREADS_PER_MULTIPROCESSOR) = 2048,
    IS(MAX_BLOCKS_PER_MULTIPROCESSOR) = 32,
    IS(MAX_BLOCK_DIM_X) = 1024,
    IS(MAX_BLOCK_DIM_Y) = 1024,
    IS(MAX_BLOCK_DIM_Z) = 64,
    IS(MAX_GRID_DIM_X) = INT32_MAX,
    IS(MAX_GRID_DIM_Y) = 65535,
    IS(MAX_GRID_DIM_Z) = 65535,
    IS(MAX_REGISTERS_PER_BLOCK) = 65536,
    IS(MAX_REGISTERS_PER_MULTIPROCESSOR) = 65536,
    IS(MAX_SHARED_MEMORY_PER_BLOCK) = 48 << 10,
    IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) = 227 << 10,
    IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) = 228 << 10,
    IS(RESERVED_SHARED_MEMORY_PER_BLOCK) = 1024,
    IS(TOTAL_CONSTANT_MEMORY) = 64 << 10,
    IS(L2_CACHE_SIZE) = 50 << 20,
    IS(CLOCK_RATE) = 1980000,
    IS(MEMORY_CLOCK_RATE) = 2619000,
    IS(GLOBAL_MEMORY_BUS_WIDTH) = 5120,
    IS(TEXTURE_ALIGNMENT) = 512,
    IS(MAX_PITCH) = INT32_MAX,
    IS(ASYNC_ENGINE_COUNT) = 3,
    IS(CONCURRENT_KERNELS) = 1,
    IS(UNIFIED_ADDRESSING) = 1,
    IS(CAN_MAP_HOST_MEMORY) = 1,
    IS(HOST_REGISTER_SUPPORTED) = 1,
    IS(HOST_NUMA_ID) = -1, /* as where the system has no NUMA */
    IS(MANAGED_MEMORY) = 1,
    IS(CONCURRENT_MANAGED_ACCESS) = 1,
    IS(STREAM_PRIORITIES_SUPPORTED) = 1,
    IS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) = 1,
};

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice ordinal) {
    ENTER_DEVICE(ordinal);
    const struct gpu *gpu = &device->gpu;
    if (which == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID) *value = FIRST_BUS + gpu->card;
    else if (which == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) *value = gpu->has_mempools;
    else if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)
        *value = gpu->exclusive_process * CU_COMPUTEMODE_EXCLUSIVE_PROCESS;
    else *value = which < LENGTH(attributes) ? attributes[which] : 0;
    return CUDA_SUCCESS;
}
