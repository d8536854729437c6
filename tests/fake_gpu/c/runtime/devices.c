/* Devices, and the primary context that the runtime makes on one when a call first needs it. */
#include <pthread.h>

#include "runtime.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
/* The runtime holds one reference to each. */
static CUcontext primaries[MAX_GPUS];

static cudaError_t retain_primary(int ordinal) {
    unsigned flags;
    int is_active;
    TRY(DRIVER(cuDevicePrimaryCtxGetState, ordinal, &flags, &is_active));
    if (is_active && primaries[ordinal]) return cudaSuccess;
    bool was_reset = primaries[ordinal];
    TRY(DRIVER(cuDevicePrimaryCtxRetain, &primaries[ordinal], ordinal));
    return was_reset ? DRIVER(cuDevicePrimaryCtxRelease, ordinal) : cudaSuccess;
}

/* Since CUDA 12 this makes the context. */
cudaError_t cudaSetDevice(int ordinal) {
    pthread_mutex_lock(&mutex);
    cudaError_t status = retain_primary(ordinal);
    pthread_mutex_unlock(&mutex);
    return status ?: DRIVER(cuCtxSetCurrent, primaries[ordinal]);
}

cudaError_t cudaGetDevice(int *ordinal) {
    CUcontext context;
    TRY(DRIVER(cuCtxGetCurrent, &context));
    *ordinal = 0;
    return context ? DRIVER(cuCtxGetDevice, ordinal) : cudaSuccess;
}

cudaError_t bind_context(void) {
    CUcontext context;
    int ordinal, is_active;
    unsigned flags;
    TRY(DRIVER(cuCtxGetCurrent, &context));
    if (!context) return cudaSetDevice(0);
    TRY(DRIVER(cuCtxGetDevice, &ordinal));
    if (context != primaries[ordinal]) return cudaSuccess;
    TRY(DRIVER(cuDevicePrimaryCtxGetState, ordinal, &flags, &is_active));
    return is_active ? cudaSuccess : cudaSetDevice(ordinal);
}

cudaError_t cudaDeviceReset(void) {
    int ordinal;
    TRY(cudaGetDevice(&ordinal));
    return DRIVER(cuDevicePrimaryCtxReset, ordinal);
}

cudaError_t cudaDeviceSynchronize(void) { return IN_CONTEXT(cuCtxSynchronize); }
cudaError_t cudaDeviceGetPCIBusId(char *id, int room, int ordinal) {
    return DRIVER(cuDeviceGetPCIBusId, id, room, ordinal);
}
cudaError_t cudaDeviceCanAccessPeer(int *can, int ordinal, int peer) {
    return DRIVER(cuDeviceCanAccessPeer, can, ordinal, peer);
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 0;
    return DRIVER(cuDeviceGetCount, count);
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int ordinal) {
    return DRIVER(cuDeviceGetAttribute, value, (CUdevice_attribute)which, ordinal);
}

static int attribute(enum cudaDeviceAttr which, int ordinal) {
    int value = 0;
    cudaDeviceGetAttribute(&value, which, ordinal);
    return value;
}

#define OF(name) attribute(cudaDevAttr##name, ordinal)

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int ordinal) {
    *properties = (struct cudaDeviceProp){
        .major = OF(ComputeCapabilityMajor),
        .minor = OF(ComputeCapabilityMinor),
        .multiProcessorCount = OF(MultiProcessorCount),
        .warpSize = OF(WarpSize),
        .maxThreadsPerBlock = OF(MaxThreadsPerBlock),
        .maxThreadsPerMultiProcessor = OF(MaxThreadsPerMultiProcessor),
        .maxBlocksPerMultiProcessor = OF(MaxBlocksPerMultiprocessor),
        .maxThreadsDim = {OF(MaxBlockDimX), OF(MaxBlockDimY), OF(MaxBlockDimZ)},
        .maxGridSize = {OF(MaxGridDimX), OF(MaxGridDimY), OF(MaxGridDimZ)},
        .regsPerBlock = OF(MaxRegistersPerBlock),
        .regsPerMultiprocessor = OF(MaxRegistersPerMultiprocessor),
        .sharedMemPerBlock = OF(MaxSharedMemoryPerBlock),
        .sharedMemPerBlockOptin = OF(MaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = OF(MaxSharedMemoryPerMultiprocessor),
        .l2CacheSize = OF(L2CacheSize),
        .memoryBusWidth = OF(GlobalMemoryBusWidth),
        .pciBusID = OF(PciBusId),
        .unifiedAddressing = OF(UnifiedAddressing),
        .canMapHostMemory = OF(CanMapHostMemory),
        .managedMemory = OF(ManagedMemory),
        .memoryPoolsSupported = OF(MemoryPoolsSupported),
    };
    TRY(DRIVER(cuDeviceGetName, properties->name, sizeof properties->name, ordinal));
    TRY(DRIVER(cuDeviceGetUuid, &properties->uuid, ordinal));
    return DRIVER(cuDeviceTotalMem, &properties->totalGlobalMem, ordinal);
}
