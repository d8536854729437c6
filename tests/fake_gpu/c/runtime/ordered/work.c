/* The calls that take a stream, or use the default one. */
#include "../runtime.h"

/* ---- Memory ---- */

cudaError_t cudaMallocAsync(void **pointer, size_t bytes, cudaStream_t stream) {
    return IN_CONTEXT(cuMemAllocAsync, (CUdeviceptr *)pointer, bytes, stream);
}

cudaError_t cudaMallocFromPoolAsync(void **pointer, size_t bytes, cudaMemPool_t pool, cudaStream_t stream) {
    return IN_CONTEXT(cuMemAllocFromPoolAsync, (CUdeviceptr *)pointer, bytes, pool, stream);
}

cudaError_t cudaFreeAsync(void *pointer, cudaStream_t stream) {
    return IN_CONTEXT(cuMemFreeAsync, (CUdeviceptr)pointer, stream);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    return IN_CONTEXT(cuMemcpy, (CUdeviceptr)to, (CUdeviceptr)from, bytes);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return IN_CONTEXT(cuMemcpyAsync, (CUdeviceptr)to, (CUdeviceptr)from, bytes, stream);
}

#define ROWS                                                 \
    &(CUDA_MEMCPY2D){.dstMemoryType = CU_MEMORYTYPE_UNIFIED, \
                     .dstDevice = (CUdeviceptr)to,           \
                     .dstPitch = to_pitch,                   \
                     .srcMemoryType = CU_MEMORYTYPE_UNIFIED, \
                     .srcDevice = (CUdeviceptr)from,         \
                     .srcPitch = from_pitch,                 \
                     .WidthInBytes = width,                  \
                     .Height = height}

cudaError_t cudaMemcpy2D(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width, size_t height,
                         enum cudaMemcpyKind kind) {
    return IN_CONTEXT(cuMemcpy2D, ROWS);
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width,
                              size_t height, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return IN_CONTEXT(cuMemcpy2DAsync, ROWS, stream);
}

cudaError_t cudaMemset(void *to, int value, size_t bytes) {
    return IN_CONTEXT(cuMemsetD8, (CUdeviceptr)to, value, bytes);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    return IN_CONTEXT(cuMemsetD8Async, (CUdeviceptr)to, value, bytes, stream);
}

/* ---- Streams and events ---- */

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return IN_CONTEXT(cuStreamSynchronize, stream); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return IN_CONTEXT(cuStreamQuery, stream); }
cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned *flags) {
    return IN_CONTEXT(cuStreamGetFlags, stream, flags);
}
cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long *id) {
    return IN_CONTEXT(cuStreamGetId, stream, id);
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return IN_CONTEXT(cuEventRecord, event, stream); }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return IN_CONTEXT(cuStreamWaitEvent, stream, event, flags);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
    return IN_CONTEXT(cuStreamGetPriority, stream, priority);
}

cudaError_t cudaStreamGetDevice(cudaStream_t stream, int *ordinal) {
    TRY(bind_context());
    __typeof__(cuStreamGetDevice) *get_device = look_up("cuStreamGetDevice", CUDA_VERSION_NUMBER, STREAM_FLAG);
    return noted(get_device(stream, ordinal));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    return IN_CONTEXT(cuStreamIsCapturing, stream, (CUstreamCaptureStatus *)status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
    return cudaStreamIsCapturing(stream, status);
}

/* ---- Launches ---- */

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *argument) {
    return IN_CONTEXT(cuLaunchHostFunc, stream, function, argument);
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void *argument, unsigned flags) {
    return IN_CONTEXT(cuStreamAddCallback, stream, (CUstreamCallback)callback, argument, flags);
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
    return IN_CONTEXT(cuLaunchKernel, (CUfunction)function, grid.x, grid.y, grid.z, block.x, block.y, block.z,
                      shared_bytes, stream, arguments, NULL);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *launch, const void *function, void **arguments) {
    return cudaLaunchKernel(function, launch->gridDim, launch->blockDim, arguments, launch->dynamicSmemBytes,
                            launch->stream);
}

#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
#define __cudaLaunchKernel __cudaLaunchKernel_ptsz
#endif

EXPORT cudaError_t __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                                      cudaStream_t stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}
