/* The real driver, as the files that stand in for its functions call it. */
#pragma once
#include "meter.h"

/* As in cuda.h. */
typedef int result;
typedef uint64_t pointer;
enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_SUPPORTED = 801 };
enum { LOCATION_DEVICE = 1, LOCATION_HOST_NUMA = 3, CAPTURE_RELAXED = 2 };
/* How CUmemAllocationProp and CUmemPoolProps both begin. */
struct allocation_properties {
    int type, handle_types, location_type, location_id;
};

void *find_in_driver(const char *name);

/* Calls the real driver. */
#define DRIVER(name, type, ...) \
    ({ \
        static void *_Atomic drivers_own; \
        if (!drivers_own) drivers_own = find_in_driver(#name); \
        ((result(*) type)drivers_own)(__VA_ARGS__); \
    })

static inline void *current_context(void) {
    void *context = NULL;
    DRIVER(cuCtxGetCurrent, (void **), &context);
    return context;
}

/* In any other mode than the relaxed one, even reading a pool's size spoils a graph that some thread is capturing. */
static inline int exchange_capture_mode(int mode) {
    DRIVER(cuThreadExchangeStreamCaptureMode, (int *), &mode);
    return mode;
}

/* ---- overflow.c: pinned RAM in place of device memory ---- */

result allocate_pinned(pointer *address, size_t size, void *context);
result free_pinned(const struct block *block);
/* Once the stream has done all that is queued in it. */
result free_pinned_after(const struct block *block, void *stream);
result create_pinned(uint64_t *handle, size_t size, const struct allocation_properties *where, uint64_t flags);

EXPORTED result cuPointerGetAttribute(void *value, int attribute, pointer address);
EXPORTED result cuPointerGetAttributes(unsigned count, int *attributes, void **values, pointer address);
EXPORTED result cuMemGetAddressRange_v2(pointer *start, size_t *size, pointer address);
/* The hints for managed memory. A CUmemLocation is passed as 64 bits. */
EXPORTED result cuMemAdvise(pointer address, size_t size, int advice, int device);
EXPORTED result cuMemAdvise_v2(pointer address, size_t size, int advice, uint64_t location);
#define DECLARE_HINTS_IN_A_STREAM(suffix) \
    EXPORTED result cuMemPrefetchAsync##suffix(pointer address, size_t size, int device, void *stream); \
    EXPORTED result cuMemPrefetchAsync_v2##suffix(pointer address, size_t size, uint64_t location, unsigned flags, \
                                                  void *stream); \
    EXPORTED result cuStreamAttachMemAsync##suffix(void *stream, pointer address, size_t size, unsigned flags);
DECLARE_HINTS_IN_A_STREAM()
DECLARE_HINTS_IN_A_STREAM(_ptsz)
