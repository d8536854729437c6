/* The runtime keeps no memory or work of its own. Like the real one, it finds the driver by name and asks it for each
   function, so whatever stands before the driver sees every call. */
#pragma once
#include <cuda.h>
#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop
#include <string.h>

#include "../machine.h"

/* The files in `ordered/` are compiled twice. The second time, the header gives their functions per-thread names. */
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
#define STREAM_FLAG CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM
#else
#define STREAM_FLAG CU_GET_PROC_ADDRESS_LEGACY_STREAM
#endif

/* The newest version in which every function that is used here has the signature that cuda.h gives its name. */
enum { ASKED_VERSION = 12000 };

/* NULL if the driver lacks it. */
void *look_up(const char *name, int version, unsigned long long flags);
/* Keeps a failure for `cudaGetLastError`. The two APIs number their errors alike. */
cudaError_t noted(int status);
cudaError_t start_driver(void);
cudaError_t bind_context(void);

#define TRY(call)                     \
    do {                              \
        cudaError_t status_ = (call); \
        if (status_) return status_;  \
    } while (0)

#define CALL(text, name, ...)                                                         \
    ({                                                                                \
        static __typeof__(name) *function_;                                           \
        if (!function_) function_ = look_up(text, ASKED_VERSION, STREAM_FLAG);        \
        noted(function_ ? (int)function_(__VA_ARGS__) : cudaErrorInsufficientDriver); \
    })
/* A call that needs no context. */
#define DRIVER(name, ...) (start_driver() ?: CALL(#name, name, __VA_ARGS__))
/* One that makes the device's primary context, unless the thread has a context. */
#define IN_CONTEXT(name, ...) (bind_context() ?: CALL(#name, name, __VA_ARGS__))
