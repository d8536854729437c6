/* Pinned RAM in place of device memory. With unified addressing, the GPU reaches it at the address that the CPU has. */
#include "driver.h"

/* As in cuda.h. */
enum { PINNED_PORTABLE = 1, PINNED_MAPPED = 2, DEVICE_HOST_NUMA_ID = 134, MEMORY_TYPE_DEVICE = 2 };
enum { POINTER_MEMORY_TYPE = 2, POINTER_HOST_POINTER = 4, POINTER_IS_MANAGED = 8 };
struct physical_properties {
    struct allocation_properties where;
    void *windows_metadata;
    /* Compression, GPUDirect RDMA and sparse tiles, none of which RAM has. */
    unsigned char flags[8];
};

/* Pinning and unpinning are slow and may wait for the device. A stream-ordered call needs no current context. */
#define IN_CONTEXT(context, call) \
    ({ \
        void *thread_state = release_gil(), *popped; \
        int mode = exchange_capture_mode(CAPTURE_RELAXED); \
        bool is_pushed = context && DRIVER(cuCtxPushCurrent_v2, (void *), context) == SUCCESS; \
        result status = call; \
        if (is_pushed) DRIVER(cuCtxPopCurrent_v2, (void **), &popped); \
        exchange_capture_mode(mode); \
        restore_gil(thread_state); \
        status; \
    })

/* A driver or a card that cannot do it has no such memory to give. */
static result as_allocation(result status) {
    return status == NOT_SUPPORTED || status == INVALID_VALUE ? OUT_OF_MEMORY : status;
}

result allocate_pinned(pointer *address, size_t size, void *context) {
    unsigned flags = PINNED_PORTABLE | PINNED_MAPPED;
    return as_allocation(
        IN_CONTEXT(context, DRIVER(cuMemHostAlloc, (pointer *, size_t, unsigned), address, size, flags)));
}

/* Like cuMemFree, it waits for the kernels that are queued. */
result free_pinned(const struct block *block) {
    return IN_CONTEXT(block->context, DRIVER(cuMemFreeHost, (pointer), block->key));
}

/* A free that was put off would let a task that runs ahead of its kernels pin RAM without bound. */
result free_pinned_after(const struct block *block, void *stream) {
    return IN_CONTEXT(NULL, DRIVER(cuStreamSynchronize, (void *), stream)) ?: free_pinned(block);
}

/* Only a location with a NUMA node may keep the handle types that the caller asks for. */
result create_pinned(uint64_t *handle, size_t size, const struct allocation_properties *where, uint64_t flags) {
    int node = 0;
    DRIVER(cuDeviceGetAttribute, (int *, int, int), &node, DEVICE_HOST_NUMA_ID, where->location_id);
    struct physical_properties in_ram = {
        .where = {where->type, where->handle_types, LOCATION_HOST_NUMA, node < 0 ? 0 : node}};
    return as_allocation(
        DRIVER(cuMemCreate, (uint64_t *, size_t, const void *, uint64_t), handle, size, &in_ram, flags));
}

/* ---- A block that has overflowed passes for what was asked for ----
 *
 * A library that took it for RAM would read it with the CPU: ahead of the kernels that write it, or, if it is virtual
 * memory, with a fault. */

/* False if a block of that kind has no such attribute. */
static bool correct(void *value, int attribute, enum block_kind kind) {
    if (attribute == POINTER_MEMORY_TYPE) *(unsigned *)value = MEMORY_TYPE_DEVICE;
    if (attribute == POINTER_IS_MANAGED && kind == MANAGED) *(bool *)value = true;
    if (attribute != POINTER_HOST_POINTER || kind == MANAGED) return true;
    *(void **)value = NULL;
    return false;
}

result cuPointerGetAttribute(void *value, int attribute, pointer address) {
    struct block block;
    result status = DRIVER(cuPointerGetAttribute, (void *, int, pointer), value, attribute, address);
    if (status == SUCCESS && has_overflowed(address, &block) && !correct(value, attribute, block.kind))
        return INVALID_VALUE;
    return status;
}

result cuPointerGetAttributes(unsigned count, int *attributes, void **values, pointer address) {
    struct block block;
    result status =
        DRIVER(cuPointerGetAttributes, (unsigned, int *, void **, pointer), count, attributes, values, address);
    if (status == SUCCESS && has_overflowed(address, &block))
        for (unsigned index = 0; index < count; index++) correct(values[index], attributes[index], block.kind);
    return status;
}

/* The driver promises an answer only for device memory. Numba asks it for a block's size. */
result cuMemGetAddressRange_v2(pointer *start, size_t *size, pointer address) {
    struct block block;
    if (!has_overflowed(address, &block) || block.kind == PHYSICAL)
        return DRIVER(cuMemGetAddressRange_v2, (pointer *, size_t *, pointer), start, size, address);
    if (start) *start = block.key;
    if (size) *size = block.size_bytes;
    return SUCCESS;
}

/* The driver would reject a hint about where pinned RAM is to live. */
static bool stands_for_managed(pointer address) {
    struct block block;
    return has_overflowed(address, &block) && block.kind == MANAGED;
}

#define HINT(name, type, ...) return stands_for_managed(address) ? SUCCESS : DRIVER(name, type, __VA_ARGS__)

result cuMemAdvise(pointer address, size_t size, int advice, int device) {
    HINT(cuMemAdvise, (pointer, size_t, int, int), address, size, advice, device);
}

result cuMemAdvise_v2(pointer address, size_t size, int advice, uint64_t location) {
    HINT(cuMemAdvise_v2, (pointer, size_t, int, uint64_t), address, size, advice, location);
}

#define HINTS_IN_A_STREAM(suffix) \
    result cuMemPrefetchAsync##suffix(pointer address, size_t size, int device, void *stream) { \
        HINT(cuMemPrefetchAsync##suffix, (pointer, size_t, int, void *), address, size, device, stream); \
    } \
    result cuMemPrefetchAsync_v2##suffix(pointer address, size_t size, uint64_t location, unsigned flags, \
                                         void *stream) { \
        HINT(cuMemPrefetchAsync_v2##suffix, (pointer, size_t, uint64_t, unsigned, void *), address, size, location, \
             flags, stream); \
    } \
    result cuStreamAttachMemAsync##suffix(void *stream, pointer address, size_t size, unsigned flags) { \
        HINT(cuStreamAttachMemAsync##suffix, (void *, pointer, size_t, unsigned), stream, address, size, flags); \
    }

HINTS_IN_A_STREAM()
HINTS_IN_A_STREAM(_ptsz)
