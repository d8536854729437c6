/* Making streams and events. Queued work may refer to them after their destruction, so they are never freed. */
#include <unistd.h>

#include "driver.h"

CUresult resolve_stream(CUstream *stream, CUstream default_stream) {
    CUstream handle = *stream ?: default_stream;
    if (handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD)
        return handle->context->is_active ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
    CUcontext context;
    TRY(current_context(&context));
    pid_t thread = handle == CU_STREAM_PER_THREAD ? gettid() : 0;
    CUstream *link = &context->default_streams;
    while (*link && (*link)->thread != thread) link = &(*link)->next;
    if (!*link) *link = NEW(struct CUstream_st, .context = context, .thread = thread);
    *stream = *link;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
    ENTER_CONTEXT;
    *stream = NEW(struct CUstream_st, context, flags, priority);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { return cuStreamCreateWithPriority(stream, flags, 0); }
CUresult cuStreamDestroy_v2(CUstream stream) { return CUDA_SUCCESS; }

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return CUDA_SUCCESS;
}

/* No graph is captured here, but the calls that would spoil another thread's capture are counted. */
static __thread CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

void note_unsafe_call(void) { calls.unsafeForCaptures += capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL; }

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    ENTER_CONTEXT;
    *event = NEW(struct CUevent_st, 0);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event) { return CUDA_SUCCESS; }

CUresult cuEventQuery(CUevent event) {
    ENTER_HEALTHY;
    return is_pending(event->ticket) ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    ENTER_HEALTHY;
    wait_for_ticket(event->ticket);
    return synchronised();
}

CUresult cuEventElapsedTime_v2(float *elapsed_ms, CUevent start, CUevent end) {
    TRY(cuEventQuery(start));
    TRY(cuEventQuery(end));
    *elapsed_ms = end->reached_at_ms - start->reached_at_ms;
    return CUDA_SUCCESS;
}
ALSO_AS(cuEventElapsedTime, cuEventElapsedTime_v2);
