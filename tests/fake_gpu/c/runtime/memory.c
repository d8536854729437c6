/* Memory and pools, apart from the calls that take a stream. */
#include "runtime.h"

/* Unlike the driver, the runtime accepts a size of zero. */
#define UNLESS_EMPTY(bytes, call) (*pointer = NULL, (bytes) ? (call) : bind_context())

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
    return UNLESS_EMPTY(bytes, IN_CONTEXT(cuMemAlloc, (CUdeviceptr *)pointer, bytes));
}

cudaError_t cudaMallocManaged(void **pointer, size_t bytes, unsigned flags) {
    return UNLESS_EMPTY(bytes, IN_CONTEXT(cuMemAllocManaged, (CUdeviceptr *)pointer, bytes, flags));
}

cudaError_t cudaMallocPitch(void **pointer, size_t *pitch, size_t width, size_t height) {
    return UNLESS_EMPTY(width && height, IN_CONTEXT(cuMemAllocPitch, (CUdeviceptr *)pointer, pitch, width, height, 4));
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) {
    return UNLESS_EMPTY(bytes, IN_CONTEXT(cuMemHostAlloc, pointer, bytes, flags));
}

cudaError_t cudaMallocHost(void **pointer, size_t bytes) { return cudaHostAlloc(pointer, bytes, 0); }
cudaError_t cudaFree(void *pointer) { return pointer ? IN_CONTEXT(cuMemFree, (CUdeviceptr)pointer) : bind_context(); }
cudaError_t cudaFreeHost(void *pointer) { return IN_CONTEXT(cuMemFreeHost, pointer); }
cudaError_t cudaHostUnregister(void *pointer) { return IN_CONTEXT(cuMemHostUnregister, pointer); }
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return IN_CONTEXT(cuMemGetInfo, free, total); }

cudaError_t cudaHostRegister(void *pointer, size_t bytes, unsigned flags) {
    return IN_CONTEXT(cuMemHostRegister, pointer, bytes, flags);
}

cudaError_t cudaHostGetDevicePointer(void **pointer, void *host, unsigned flags) {
    return IN_CONTEXT(cuMemHostGetDevicePointer, (CUdeviceptr *)pointer, host, flags);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *answer, const void *pointer) {
    unsigned type, is_managed;
    CUpointer_attribute which[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                                   CU_POINTER_ATTRIBUTE_HOST_POINTER};
    void *values[] = {&type, &is_managed, &answer->device, &answer->devicePointer, &answer->hostPointer};
    TRY(IN_CONTEXT(cuPointerGetAttributes, LENGTH(which), which, values, (CUdeviceptr)pointer));
    answer->type = is_managed ? cudaMemoryTypeManaged : type;
    return cudaSuccess;
}

/* There are no graphs, but PyTorch's statistics ask for their memory. */
cudaError_t cudaDeviceGetGraphMemAttribute(int ordinal, enum cudaGraphMemAttributeType which, void *bytes) {
    *(uint64_t *)bytes = 0;
    return bind_context();
}

cudaError_t cudaDeviceSetGraphMemAttribute(int ordinal, enum cudaGraphMemAttributeType which, void *bytes) {
    return bind_context();
}

/* ---- Pools, whose structures and attributes are the same in both APIs ---- */

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *pool, int ordinal) {
    return IN_CONTEXT(cuDeviceGetDefaultMemPool, pool, ordinal);
}

cudaError_t cudaDeviceGetMemPool(cudaMemPool_t *pool, int ordinal) {
    return IN_CONTEXT(cuDeviceGetMemPool, pool, ordinal);
}
cudaError_t cudaDeviceSetMemPool(int ordinal, cudaMemPool_t pool) {
    return IN_CONTEXT(cuDeviceSetMemPool, ordinal, pool);
}
cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) { return IN_CONTEXT(cuMemPoolDestroy, pool); }
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t bytes) { return IN_CONTEXT(cuMemPoolTrimTo, pool, bytes); }

cudaError_t cudaMemPoolCreate(cudaMemPool_t *pool, const struct cudaMemPoolProps *properties) {
    return IN_CONTEXT(cuMemPoolCreate, pool, (const CUmemPoolProps *)properties);
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr which, void *value) {
    return IN_CONTEXT(cuMemPoolGetAttribute, pool, (CUmemPool_attribute)which, value);
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr which, void *value) {
    return IN_CONTEXT(cuMemPoolSetAttribute, pool, (CUmemPool_attribute)which, value);
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t pool, const struct cudaMemAccessDesc *accesses, size_t count) {
    return IN_CONTEXT(cuMemPoolSetAccess, pool, (const CUmemAccessDesc *)accesses, count);
}
