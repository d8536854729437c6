/* Starting the driver, finding its functions, and what tests ask about the process. */
#include "../errors.h"
#include "driver.h"
#include "entry_points.h"

pthread_mutex_t driver_mutex = PTHREAD_MUTEX_INITIALIZER;
bool is_poisoned;
struct calls calls;

static enum { NEW, STARTED, FORKED } stage;

void unlock_driver(int *unused) { pthread_mutex_unlock(&driver_mutex); }
CUresult check_started(void) { return stage == STARTED ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED; }
CUresult check_health(void) { return is_poisoned ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS; }

/* As with the real driver, a child that is forked after the start cannot use CUDA. */
static void disable_in_child(void) {
    pthread_mutex_init(&driver_mutex, NULL);
    stage = FORKED;
}

CUresult cuInit(unsigned flags) {
    LOCK;
    if (stage == NEW) {
        TRY(find_devices());
        pthread_atfork(NULL, NULL, disable_in_child);
        stage = STARTED;
    }
    return check_started();
}

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION_NUMBER;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult code, const char **name) {
    REQUIRE(*name = error_name(code));
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult code, const char **text) {
    *text = error_text(code);
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *outcome) {
    bool wants_per_thread = flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    CUdriverProcAddressQueryResult failure = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    *function = NULL;
    for (const struct entry_point *each = entry_points; each->name && !*function; each++) {
        if (strcmp(each->name, name) || (each->is_per_thread && !wants_per_thread)) continue;
        if (each->since_version <= version) *function = each->function;
        failure = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
    }
    if (outcome) *outcome = *function ? CU_GET_PROC_ADDRESS_SUCCESS : failure;
    return CUDA_SUCCESS;
}

#undef cuGetProcAddress
EXPORT CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags) {
    cuGetProcAddress_v2(name, function, version, flags, NULL);
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

EXPORT const struct calls *fakeCalls(void) { return &calls; }
EXPORT int fakeIsPoisoned(void) { return is_poisoned; }
EXPORT void fakePoison(void) { is_poisoned = true; }
