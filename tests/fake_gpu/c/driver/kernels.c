/* A test's kernel: a function on the host that runs once something waits for it. */
#include "driver.h"

static void run_kernel(const struct work *work) { ((CUhostFn)work->to)(work->from); }

EXPORT CUresult fakeLaunch(CUstream stream, CUhostFn kernel, void *argument) {
    ENTER_STREAM(stream);
    enqueue((struct work){stream, run_kernel, kernel, argument, .is_lazy = true});
    return CUDA_SUCCESS;
}
