/* Contexts. Their structures are never freed, so that a stale handle gives an error. */
#include "driver.h"

/* The thread's stack of contexts. Its bottom is no context. */
static __thread CUcontext stack[64];
static __thread size_t top;

static CUresult check_context(CUcontext context) {
    if (!context) return CUDA_ERROR_INVALID_CONTEXT;
    return context->is_active ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult current_context(CUcontext *context) { return check_context(*context = stack[top]); }

static CUresult push(CUcontext context) {
    REQUIRE(context && top + 1 < LENGTH(stack));
    stack[++top] = context;
    return CUDA_SUCCESS;
}

static CUcontext new_context(struct device *device) {
    CUcontext context = NEW(struct CUctx_st, .device = device);
    context->default_streams = NEW(struct CUstream_st, .context = context);
    return context;
}

static CUresult activate(CUcontext context) {
    if (context->is_active) return CUDA_SUCCESS;
    TRY(charge_context(context->device));
    calls.contextCreate++;
    context->is_active = true;
    return CUDA_SUCCESS;
}

/* Stream-ordered and virtual memory belong to no context, and stay. */
static void deactivate(CUcontext context) {
    wait_for_context(context);
    if (!context->is_active) return;
    context->is_active = false;
    for (struct block *block; (block = any_block_of(context));) free_block(block);
    refund_context(context->device);
}

/* ---- Primary contexts ---- */

static CUcontext primary_of(struct device *device) {
    if (!device->primary) device->primary = new_context(device);
    return device->primary;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice ordinal) {
    ENTER_DEVICE(ordinal);
    TRY(activate(primary_of(device)));
    device->primary->retains++;
    *context = device->primary;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice ordinal) {
    ENTER_DEVICE(ordinal);
    if (!primary_of(device)->retains) return CUDA_ERROR_INVALID_CONTEXT;
    if (!--device->primary->retains) deactivate(device->primary);
    return CUDA_SUCCESS;
}
ALSO_AS(cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2);

CUresult cuDevicePrimaryCtxReset_v2(CUdevice ordinal) {
    ENTER_DEVICE(ordinal);
    deactivate(primary_of(device));
    return CUDA_SUCCESS;
}
ALSO_AS(cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset_v2);

CUresult cuDevicePrimaryCtxGetState(CUdevice ordinal, unsigned *flags, int *is_active) {
    ENTER_DEVICE(ordinal);
    *flags = primary_of(device)->flags;
    *is_active = device->primary->is_active;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxSetFlags_v2(CUdevice ordinal, unsigned flags) {
    ENTER_DEVICE(ordinal);
    primary_of(device)->flags = flags;
    return CUDA_SUCCESS;
}
ALSO_AS(cuDevicePrimaryCtxSetFlags, cuDevicePrimaryCtxSetFlags_v2);

/* ---- Other contexts ---- */

EXPORT CUresult cuCtxCreate_v2(CUcontext *created, unsigned flags, CUdevice ordinal) {
    ENTER_DEVICE(ordinal);
    CUcontext context = new_context(device);
    context->flags = flags;
    TRY(activate(context));
    return push(*created = context);
}

EXPORT CUresult cuCtxCreate_v3(CUcontext *created, void *affinities, int count, unsigned flags, CUdevice ordinal) {
    return cuCtxCreate_v2(created, flags, ordinal);
}

CUresult cuCtxCreate_v4(CUcontext *created, CUctxCreateParams *parameters, unsigned flags, CUdevice ordinal) {
    return cuCtxCreate_v2(created, flags, ordinal);
}

CUresult cuCtxDestroy_v2(CUcontext context) {
    ENTER;
    TRY(check_context(context));
    if (context == context->device->primary) return CUDA_ERROR_INVALID_CONTEXT;
    deactivate(context);
    if (stack[top] == context) top--;
    return CUDA_SUCCESS;
}

/* ---- The current one ---- */

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER;
    *context = stack[top];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    ENTER;
    if (top) top--;
    return context ? push(context) : CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    ENTER;
    return push(context);
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    ENTER;
    if (!top) return CUDA_ERROR_INVALID_CONTEXT;
    if (context) *context = stack[top];
    top--;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice_v2(CUdevice *ordinal, CUcontext context) {
    ENTER;
    if (!context && !(context = stack[top])) return CUDA_ERROR_INVALID_CONTEXT;
    *ordinal = context->device->ordinal;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *ordinal) { return cuCtxGetDevice_v2(ordinal, NULL); }

CUresult cuCtxGetApiVersion(CUcontext context, unsigned *version) {
    ENTER;
    *version = 3020;
    return check_context(context ?: stack[top]);
}

CUresult cuCtxGetFlags(unsigned *flags) {
    ENTER_CONTEXT;
    *flags = context->flags;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize_v2(CUcontext context) {
    ENTER_HEALTHY;
    TRY(check_context(context = context ?: stack[top]));
    calls.deviceSynchronize++;
    wait_for_context(context);
    return synchronised();
}

CUresult cuCtxSynchronize(void) { return cuCtxSynchronize_v2(NULL); }

CUresult cuCtxSetCacheConfig(CUfunc_cache configuration) { return CUDA_SUCCESS; }
