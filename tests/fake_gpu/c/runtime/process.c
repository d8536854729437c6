/* Reaching the driver, and reporting its errors. */
#include <dlfcn.h>

#include "../errors.h"
#include "runtime.h"

static __thread cudaError_t last_error;

void *look_up(const char *name, int version, unsigned long long flags) {
    static __typeof__(cuGetProcAddress_v2) *get_address;
    void *driver, *function = NULL;
    if (!get_address && (driver = dlopen("libcuda.so.1", RTLD_NOW))) get_address = dlsym(driver, "cuGetProcAddress_v2");
    if (get_address) get_address(name, &function, version, flags, NULL);
    return function;
}

cudaError_t start_driver(void) {
    static bool has_started;
    if (!has_started) TRY(CALL("cuInit", cuInit, 0));
    has_started = true;
    return cudaSuccess;
}

cudaError_t noted(int status) {
    if (status && status != cudaErrorNotReady) last_error = status;
    return status;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    if (error != cudaErrorIllegalAddress) last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorName(cudaError_t code) { return error_name(code) ?: "unrecognized error code"; }
const char *cudaGetErrorString(cudaError_t code) { return error_text(code); }

cudaError_t cudaDriverGetVersion(int *version) { return CALL("cuDriverGetVersion", cuDriverGetVersion, version); }

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDA_VERSION_NUMBER;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *outcome) {
    TRY(start_driver());
    *function = look_up(name, version, flags);
    if (outcome) *outcome = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *outcome) {
    return cudaGetDriverEntryPointByVersion(name, function, CUDA_VERSION_NUMBER, flags, outcome);
}
