/* The driver's functions that take or give back device memory, and the look-up through which the runtime finds them. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "driver.h"

/* As in cuda.h. */
enum { POOL_RESERVED_BYTES = 5, PER_THREAD_STREAM = 2 };

/* Rows are padded to the texture alignment, which is this on every current card. */
#define PITCH_BYTES 512
/* A library makes one or two. The caches of any beyond these are left to the audit. */
#define MAX_POOLS 64

/* The metered device's ordinal. A worker may see others, whose memory is no part of its leases. */
EXPORTED _Atomic int gpuflow_device;

static result not_supported(void) { return NOT_SUPPORTED; }

void *find_in_driver(const char *name) {
    void *function = dlsym(dlopen(DRIVER_LINK, RTLD_NOW | RTLD_NOLOAD), name);
    return function ? function : (void *)not_supported;
}

static bool is_on_metered_device(void) {
    int device;
    return DRIVER(cuCtxGetDevice, (int *), &device) != SUCCESS || device == gpuflow_device;
}

static bool is_metered_location(const struct allocation_properties *where) {
    return where && where->location_type == LOCATION_DEVICE && where->location_id == gpuflow_device;
}

/* The body of a function that allocates, by the first call on the device and by the second in pinned RAM. A full card
 * may only be full of caches, so it gets a second try. */
#define ALLOCATE(is_metered, kind, size, key, context, on_device, can_overflow, in_ram) \
    if (!(is_metered)) return on_device; \
    struct payer payer = current_payer(); \
    enum tier tier; \
    for (bool is_first = true;; is_first = false) { \
        if ((tier = reserve(payer, size)) == PINNED_RAM && !(can_overflow)) { \
            payer.share->reserved_bytes += size; /* an overdraft */ \
            tier = DEVICE; \
        } \
        result status = tier == DEVICE ? (on_device) : tier == PINNED_RAM ? (in_ram) : OUT_OF_MEMORY; \
        if (status == SUCCESS) break; \
        if (tier == PINNED_RAM) payer.account->was_refused = true; \
        if (tier != DEVICE) return status; \
        payer.share->reserved_bytes -= size; \
        if (status != OUT_OF_MEMORY || !is_first) return status; \
        ask_for_caches(payer); \
    } \
    record_block((struct block){kind, key, size, payer, tier, context, .references = 1}); \
    return SUCCESS

#define ALLOCATE_IN_CONTEXT(kind, size, on_device) \
    ALLOCATE(size && is_on_metered_device(), kind, size, *address, current_context(), on_device, true, \
             allocate_pinned(address, size, NULL))

/* The driver's two ways to free each take any kind of pointer. */
#define FREE(on_device, in_ram) \
    struct block *block = begin_free(PLAIN, address); \
    result status = block && block->tier == PINNED_RAM ? (in_ram) : (on_device); \
    end_free(block, status == SUCCESS); \
    return status

/* ---- Plain memory ---- */

EXPORTED result cuMemAlloc_v2(pointer *address, size_t size) {
    ALLOCATE_IN_CONTEXT(PLAIN, size, DRIVER(cuMemAlloc_v2, (pointer *, size_t), address, size));
}

EXPORTED result cuMemAllocManaged(pointer *address, size_t size, unsigned flags) {
    ALLOCATE_IN_CONTEXT(MANAGED, size, DRIVER(cuMemAllocManaged, (pointer *, size_t, unsigned), address, size, flags));
}

EXPORTED result cuMemAllocPitch_v2(pointer *address, size_t *pitch, size_t width, size_t height, unsigned element) {
    size_t row_size = (width + PITCH_BYTES - 1) / PITCH_BYTES * PITCH_BYTES, size = row_size * height;
    if (pitch) *pitch = row_size;
    ALLOCATE_IN_CONTEXT(PLAIN, size,
                        DRIVER(cuMemAllocPitch_v2, (pointer *, size_t *, size_t, size_t, unsigned), address, pitch,
                               width, height, element));
}

EXPORTED result cuMemFree_v2(pointer address) { FREE(DRIVER(cuMemFree_v2, (pointer), address), free_pinned(block)); }

/* ---- Stream-ordered memory. An account pays for what it asks, and what a pool keeps beyond that is a cache. ---- */

static pthread_mutex_t pools_lock = PTHREAD_MUTEX_INITIALIZER;
static struct pool {
    void *_Atomic handle;
    /* Not if it is in RAM, or on another device. */
    _Atomic bool is_metered;
} pools[MAX_POOLS];
static _Atomic int pool_count;

static struct pool *find_pool(void *handle) {
    for (int place = 0; place < pool_count; place++)
        if (pools[place].handle == handle) return &pools[place];
    return NULL;
}

static void add_pool(void *handle, bool is_metered) {
    pthread_mutex_lock(&pools_lock);
    if (!find_pool(handle) && pool_count < MAX_POOLS) {
        pools[pool_count].handle = handle;
        pools[pool_count].is_metered = is_metered;
        pool_count++;
    }
    pthread_mutex_unlock(&pools_lock);
}

/* Returns whether the pool's blocks are metered. NULL is the current device's current pool. */
static bool note_pool(void *handle) {
    struct pool *pool = handle ? find_pool(handle) : NULL;
    if (pool) return pool->is_metered;
    if (!is_on_metered_device()) return false;
    if (!handle && DRIVER(cuDeviceGetMemPool, (void **, int), &handle, gpuflow_device) != SUCCESS) return true;
    if (!find_pool(handle)) add_pool(handle, true);
    return true;
}

EXPORTED result cuMemPoolCreate(void **handle, const struct allocation_properties *where) {
    result status = DRIVER(cuMemPoolCreate, (void **, const void *), handle, where);
    if (status == SUCCESS) add_pool(*handle, is_metered_location(where));
    return status;
}

static bool is_capturing(void *stream) {
    int status = 0;
    return DRIVER(cuStreamIsCapturing, (void *, int *), stream, &status) == SUCCESS && status;
}

static void *context_of(void *stream) {
    void *context = NULL;
    DRIVER(cuStreamGetCtx, (void *, void **), stream, &context);
    return context;
}

/* While its stream is captured, an allocation only adds a node to the graph, which RAM cannot stand in for. */
#define ALLOCATE_IN_STREAM(pool, stream, on_device) \
    ALLOCATE(size && note_pool(pool), STREAM_ORDERED, size, *address, tier == DEVICE ? NULL : context_of(stream), \
             on_device, !is_capturing(stream), allocate_pinned(address, size, context_of(stream)))

/* `null_stream` is the handle of the stream that these functions take NULL for. */
#define STREAM_ORDERED_FUNCTIONS(suffix, null_stream) \
    EXPORTED result cuMemAllocAsync##suffix(pointer *address, size_t size, void *stream) { \
        ALLOCATE_IN_STREAM(NULL, stream ?: null_stream, \
                           DRIVER(cuMemAllocAsync##suffix, (pointer *, size_t, void *), address, size, stream)); \
    } \
    EXPORTED result cuMemAllocFromPoolAsync##suffix(pointer *address, size_t size, void *pool, void *stream) { \
        ALLOCATE_IN_STREAM(pool, stream ?: null_stream, \
                           DRIVER(cuMemAllocFromPoolAsync##suffix, (pointer *, size_t, void *, void *), address, \
                                  size, pool, stream)); \
    } \
    EXPORTED result cuMemFreeAsync##suffix(pointer address, void *stream) { \
        FREE(DRIVER(cuMemFreeAsync##suffix, (pointer, void *), address, stream), \
             free_pinned_after(block, stream ?: null_stream)); \
    }

STREAM_ORDERED_FUNCTIONS(, (void *)1)
STREAM_ORDERED_FUNCTIONS(_ptsz, (void *)2)

EXPORTED result cuMemPoolDestroy(void *handle) {
    pthread_mutex_lock(&pools_lock);
    result status = DRIVER(cuMemPoolDestroy, (void *), handle);
    struct pool *pool = find_pool(handle);
    if (status == SUCCESS && pool) {
        pool->is_metered = pools[pool_count - 1].is_metered;
        pool->handle = pools[pool_count - 1].handle;
        pool_count--;
    }
    pthread_mutex_unlock(&pools_lock);
    return status;
}

void gpuflow_trim_pools(void) {
    if (!pool_count) return;
    int mode = exchange_capture_mode(CAPTURE_RELAXED);
    pthread_mutex_lock(&pools_lock);
    for (int place = 0; place < pool_count; place++)
        if (pools[place].is_metered) DRIVER(cuMemPoolTrimTo, (void *, size_t), pools[place].handle, 0);
    pthread_mutex_unlock(&pools_lock);
    exchange_capture_mode(mode);
}

/* All that this process has taken from the device, caches included. */
EXPORTED int64_t gpuflow_held_bytes(void) {
    int64_t total_bytes = direct_bytes;
    if (!pool_count) return total_bytes;
    int mode = exchange_capture_mode(CAPTURE_RELAXED);
    pthread_mutex_lock(&pools_lock);
    for (int place = 0; place < pool_count; place++) {
        uint64_t size = 0;
        if (pools[place].is_metered)
            DRIVER(cuMemPoolGetAttribute, (void *, int, void *), pools[place].handle, POOL_RESERVED_BYTES, &size);
        total_bytes += size;
    }
    pthread_mutex_unlock(&pools_lock);
    exchange_capture_mode(mode);
    return total_bytes;
}

/* ---- Virtual memory ---- */

EXPORTED result cuMemCreate(uint64_t *handle, size_t size, const struct allocation_properties *where, uint64_t flags) {
    ALLOCATE(size && is_metered_location(where), PHYSICAL, size, *handle, NULL,
             DRIVER(cuMemCreate, (uint64_t *, size_t, const void *, uint64_t), handle, size, where, flags), true,
             create_pinned(handle, size, where, flags));
}

EXPORTED result cuMemRetainAllocationHandle(uint64_t *handle, void *address) {
    result status = DRIVER(cuMemRetainAllocationHandle, (uint64_t *, void *), handle, address);
    if (status == SUCCESS) retain_physical(*handle);
    return status;
}

EXPORTED result cuMemMap(pointer address, size_t size, size_t offset, uint64_t handle, uint64_t flags) {
    result status =
        DRIVER(cuMemMap, (pointer, size_t, size_t, uint64_t, uint64_t), address, size, offset, handle, flags);
    if (status == SUCCESS) record_mapping(address, size, handle);
    return status;
}

/* These two forget first, since the driver may give the same handle to another thread as soon as it is free. */
EXPORTED result cuMemRelease(uint64_t handle) {
    release_physical(handle);
    return DRIVER(cuMemRelease, (uint64_t), handle);
}

EXPORTED result cuMemUnmap(pointer address, size_t size) {
    release_mappings(address, size);
    return DRIVER(cuMemUnmap, (pointer, size_t), address, size);
}

/* ---- Contexts. A program pays for its own before it is made, and a context's end frees its plain blocks. ---- */

static bool pay_for_process(int device) { return device != gpuflow_device || reserve_context(current_payer()); }

/* A worker has room for its primary context only, so any other is a block of the task that makes it. OpenMM makes one
 * for each simulation, and it can be far larger than the simulation's arrays. */
#define CREATE_CONTEXT(name, type, ...) \
    if (!pay_for_process(device)) return OUT_OF_MEMORY; \
    int64_t size = device == gpuflow_device ? gpuflow_unattributed.context_bytes : 0; \
    ALLOCATE(size, CONTEXT, size, (uintptr_t)*context, *context, DRIVER(name, type, __VA_ARGS__), false, OUT_OF_MEMORY)

EXPORTED result cuDevicePrimaryCtxRetain(void **context, int device) {
    return pay_for_process(device) ? DRIVER(cuDevicePrimaryCtxRetain, (void **, int), context, device) : OUT_OF_MEMORY;
}

EXPORTED result cuCtxCreate_v2(void **context, unsigned flags, int device) {
    CREATE_CONTEXT(cuCtxCreate_v2, (void **, unsigned, int), context, flags, device);
}

EXPORTED result cuCtxCreate_v3(void **context, void *affinities, int count, unsigned flags, int device) {
    CREATE_CONTEXT(cuCtxCreate_v3, (void **, void *, int, unsigned, int), context, affinities, count, flags, device);
}

EXPORTED result cuCtxCreate_v4(void **context, void *parameters, unsigned flags, int device) {
    CREATE_CONTEXT(cuCtxCreate_v4, (void **, void *, unsigned, int), context, parameters, flags, device);
}

EXPORTED result cuCtxDestroy_v2(void *context) {
    result status = DRIVER(cuCtxDestroy_v2, (void *), context);
    if (status == SUCCESS) release_context(context);
    return status;
}

static bool has_primary_context(int device) {
    unsigned flags;
    int is_active = 0;
    DRIVER(cuDevicePrimaryCtxGetState, (int, unsigned *, int *), device, &flags, &is_active);
    return is_active;
}

static void *primary_context(int device) {
    void *context = NULL;
    if (has_primary_context(device) && DRIVER(cuDevicePrimaryCtxRetain, (void **, int), &context, device) == SUCCESS)
        DRIVER(cuDevicePrimaryCtxRelease_v2, (int), device);
    return context;
}

#define PRIMARY_CONTEXT_FUNCTION(name, always_frees) \
    EXPORTED result name(int device) { \
        void *context = primary_context(device); \
        result status = DRIVER(name, (int), device); \
        if (status == SUCCESS && (always_frees || !has_primary_context(device))) release_context(context); \
        return status; \
    }

PRIMARY_CONTEXT_FUNCTION(cuDevicePrimaryCtxRelease, false)
PRIMARY_CONTEXT_FUNCTION(cuDevicePrimaryCtxRelease_v2, false)
PRIMARY_CONTEXT_FUNCTION(cuDevicePrimaryCtxReset, true)
PRIMARY_CONTEXT_FUNCTION(cuDevicePrimaryCtxReset_v2, true)

/* ---- The look-up ---- */

EXPORTED result cuGetProcAddress(const char *name, void **function, int version, uint64_t flags);
EXPORTED result cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status);

static const struct {
    const char *name;
    /* The CUDA version that gave the function this signature. */
    int version;
    void *function, *per_thread_function;
} substitutes[] = {
    {"cuGetProcAddress", 12000, cuGetProcAddress_v2, NULL},
    {"cuGetProcAddress", 11030, cuGetProcAddress, NULL},
    {"cuMemAlloc", 3020, cuMemAlloc_v2, NULL},
    {"cuMemAllocManaged", 6000, cuMemAllocManaged, NULL},
    {"cuMemAllocPitch", 3020, cuMemAllocPitch_v2, NULL},
    {"cuMemFree", 3020, cuMemFree_v2, NULL},
    {"cuMemAllocAsync", 11020, cuMemAllocAsync, cuMemAllocAsync_ptsz},
    {"cuMemAllocFromPoolAsync", 11020, cuMemAllocFromPoolAsync, cuMemAllocFromPoolAsync_ptsz},
    {"cuMemFreeAsync", 11020, cuMemFreeAsync, cuMemFreeAsync_ptsz},
    {"cuMemPoolCreate", 11020, cuMemPoolCreate, NULL},
    {"cuMemPoolDestroy", 11020, cuMemPoolDestroy, NULL},
    {"cuMemCreate", 10020, cuMemCreate, NULL},
    {"cuMemRetainAllocationHandle", 11000, cuMemRetainAllocationHandle, NULL},
    {"cuMemMap", 10020, cuMemMap, NULL},
    {"cuMemRelease", 10020, cuMemRelease, NULL},
    {"cuMemUnmap", 10020, cuMemUnmap, NULL},
    {"cuPointerGetAttribute", 4000, cuPointerGetAttribute, NULL},
    {"cuPointerGetAttributes", 7000, cuPointerGetAttributes, NULL},
    {"cuMemGetAddressRange", 3020, cuMemGetAddressRange_v2, NULL},
    {"cuMemAdvise", 12020, cuMemAdvise_v2, NULL},
    {"cuMemAdvise", 8000, cuMemAdvise, NULL},
    {"cuMemPrefetchAsync", 12020, cuMemPrefetchAsync_v2, cuMemPrefetchAsync_v2_ptsz},
    {"cuMemPrefetchAsync", 8000, cuMemPrefetchAsync, cuMemPrefetchAsync_ptsz},
    {"cuStreamAttachMemAsync", 7000, cuStreamAttachMemAsync, cuStreamAttachMemAsync_ptsz},
    {"cuStreamAttachMemAsync", 6000, cuStreamAttachMemAsync, NULL},
    {"cuDevicePrimaryCtxRetain", 7000, cuDevicePrimaryCtxRetain, NULL},
    {"cuCtxCreate", 12050, cuCtxCreate_v4, NULL},
    {"cuCtxCreate", 11040, cuCtxCreate_v3, NULL},
    {"cuCtxCreate", 3020, cuCtxCreate_v2, NULL},
    {"cuCtxDestroy", 4000, cuCtxDestroy_v2, NULL},
    {"cuDevicePrimaryCtxRelease", 11000, cuDevicePrimaryCtxRelease_v2, NULL},
    {"cuDevicePrimaryCtxRelease", 7000, cuDevicePrimaryCtxRelease, NULL},
    {"cuDevicePrimaryCtxReset", 11000, cuDevicePrimaryCtxReset_v2, NULL},
    {"cuDevicePrimaryCtxReset", 7000, cuDevicePrimaryCtxReset, NULL},
};

/* A later CUDA may give a name another signature. So the driver is asked for the version that is known here, and only
 * the very same function is replaced. */
static void substitute(const char *name, void **function, int version, uint64_t flags) {
    for (size_t index = 0; index < sizeof substitutes / sizeof *substitutes; index++) {
        if (strcmp(name, substitutes[index].name) != 0 || version < substitutes[index].version) continue;
        void *known = NULL, *per_thread = substitutes[index].per_thread_function;
        DRIVER(cuGetProcAddress_v2, (const char *, void **, int, uint64_t, int *), name, &known,
               substitutes[index].version, flags, NULL);
        if (known == *function)
            *function = per_thread && flags & PER_THREAD_STREAM ? per_thread : substitutes[index].function;
        return;
    }
}

result cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
    result status = DRIVER(cuGetProcAddress, (const char *, void **, int, uint64_t), name, function, version, flags);
    if (status == SUCCESS && *function) substitute(name, function, version, flags);
    return status;
}

result cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    result status = DRIVER(cuGetProcAddress_v2, (const char *, void **, int, uint64_t, int *), name, function, version,
                           flags, found);
    if (status == SUCCESS && *function) substitute(name, function, version, flags);
    return status;
}
