/* Launching in a stream, waiting for it and asking about it. */
#include <time.h>

#include "../driver.h"

#define TELL(answer, value) \
    ENTER_STREAM(stream);   \
    *answer = value;        \
    return CUDA_SUCCESS

CUresult cuStreamGetFlags(CUstream stream, unsigned *flags) { TELL(flags, stream->flags); }
CUresult cuStreamGetPriority(CUstream stream, int *priority) { TELL(priority, stream->priority); }
CUresult cuStreamGetId(CUstream stream, unsigned long long *id) { TELL(id, (uintptr_t)stream); }
CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) { TELL(context, stream->context); }
CUresult cuStreamGetDevice(CUstream stream, CUdevice *ordinal) { TELL(ordinal, stream->context->device->ordinal); }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    TELL(status, CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext *context, CUgreenCtx *green) {
    if (green) *green = NULL;
    return cuStreamGetCtx(stream, context);
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                const CUgraphNode **nodes, const CUgraphEdgeData **edges, size_t *count) {
    return cuStreamIsCapturing(stream, status);
}

CUresult cuStreamQuery(CUstream stream) {
    ENTER_STREAM(stream);
    return is_busy(stream) ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER_STREAM(stream);
    calls.streamSynchronize++;
    note_unsafe_call();
    wait_for_stream(stream);
    return synchronised();
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    ENTER_STREAM(stream);
    enqueue((struct work){stream, .after = event->ticket});
    return CUDA_SUCCESS;
}

static void note_time(const struct work *work) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    ((CUevent)work->to)->reached_at_ms = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER_STREAM(stream);
    event->ticket = enqueue((struct work){stream, note_time, event});
    return CUDA_SUCCESS;
}

CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) { return cuEventRecord(event, stream); }

static void call_function(const struct work *work) { ((CUhostFn)work->to)(work->from); }
static void call_back(const struct work *work) { ((CUstreamCallback)work->to)(work->stream, CUDA_SUCCESS, work->from); }

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
    ENTER_STREAM(stream);
    enqueue((struct work){stream, call_function, function, argument});
    return CUDA_SUCCESS;
}

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void *argument, unsigned flags) {
    ENTER_STREAM(stream);
    enqueue((struct work){stream, call_back, callback, argument});
    return CUDA_SUCCESS;
}

/* A compiled kernel does nothing, but takes its place in the order. */
static CUresult launch(CUstream stream) {
    ENTER_STREAM(stream);
    calls.launchKernel++;
    enqueue((struct work){stream});
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **arguments,
                        void **extra) {
    return launch(stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *configuration, CUfunction function, void **arguments, void **extra) {
    return launch(configuration->hStream);
}
