/* Stream-ordered pools. A real one remaps its pages and so never fragments: here its bytes are only counted, and freed
   blocks are kept apart from that count, to be handed out again with what they hold. */
#include <sys/mman.h>

#include "driver.h"

struct freed {
    struct block block;
    CUstream stream;
    /* Of the free's mark in that stream. */
    uint64_t ticket;
    struct freed *next;
};

struct CUmemPoolHandle_st {
    struct device *device;
    bool is_on_host, is_destroyed;
    size_t used_bytes, reserved_bytes, used_high_bytes, reserved_high_bytes, threshold_bytes, max_bytes;
    /* The latest first. */
    struct freed *freed;
    CUmemoryPool next;
};

static CUmemoryPool pools;

static size_t larger(size_t a, size_t b) { return a > b ? a : b; }

static CUmemoryPool new_pool(struct device *device) {
    return pools = NEW(struct CUmemPoolHandle_st, .device = device, .next = pools);
}

static CUmemoryPool default_pool(struct device *device) {
    if (!device->default_pool && device->gpu.has_mempools) device->default_pool = new_pool(device);
    return device->default_pool;
}

CUmemoryPool current_pool(struct device *device) { return device->current_pool ?: default_pool(device); }

static bool may_reuse(const struct freed *freed, CUstream stream) {
    return freed->stream == stream || !is_pending(freed->ticket);
}

/* In use, or freed in another stream that has not come that far. */
static size_t taken_bytes(CUmemoryPool pool, CUstream stream) {
    size_t bytes = pool->used_bytes;
    for (struct freed *each = pool->freed; each; each = each->next)
        bytes += may_reuse(each, stream) ? 0 : each->block.bytes;
    return bytes;
}

/* Keeps no more freed blocks than the pool has spare bytes. A faulty kernel must find wrong data and not a hole, so
   nothing is unmapped while any is queued. */
static void unmap_surplus(CUmemoryPool pool) {
    if (is_anything_pending()) return;
    size_t spare_bytes = pool->reserved_bytes - pool->used_bytes;
    for (struct freed **link = &pool->freed, *each; (each = *link);) {
        if (each->block.bytes <= spare_bytes) {
            spare_bytes -= each->block.bytes;
            link = &each->next;
        } else {
            munmap((void *)each->block.address, each->block.mapped_bytes);
            *link = each->next;
            free(each);
        }
    }
}

static void trim(CUmemoryPool pool, size_t keep_bytes) {
    if (pool->reserved_bytes <= keep_bytes) return;
    keep_bytes = larger(keep_bytes, taken_bytes(pool, NULL));
    if (pool->reserved_bytes <= keep_bytes) return;
    calls.trim++;
    if (!pool->is_on_host) refund(pool->device, pool->reserved_bytes - keep_bytes);
    pool->reserved_bytes = keep_bytes;
    unmap_surplus(pool);
}

void trim_pools_to_thresholds(void) {
    for (CUmemoryPool pool = pools; pool; pool = pool->next) trim(pool, pool->threshold_bytes);
}

static CUresult reserve(CUmemoryPool pool, size_t bytes, CUstream stream) {
    if (bytes > SIZE_MAX / 2 || (pool->max_bytes && pool->used_bytes + bytes > pool->max_bytes))
        return CUDA_ERROR_OUT_OF_MEMORY;
    for (;;) {
        size_t wanted_bytes = taken_bytes(pool, stream) + bytes;
        if (wanted_bytes <= pool->reserved_bytes) return CUDA_SUCCESS;
        struct freed *awaited = pool->freed;
        while (awaited && may_reuse(awaited, stream)) awaited = awaited->next;
        size_t short_bytes = wanted_bytes - pool->reserved_bytes;
        if (!pool->is_on_host && !awaited) TRY(charge(pool->device, short_bytes));
        if (pool->is_on_host || !awaited || try_charge(pool->device, short_bytes)) {
            pool->reserved_bytes = wanted_bytes;
            return CUDA_SUCCESS;
        }
        /* On a full card the real pool, too, makes a stream wait for another's free. */
        uint64_t ticket = awaited->ticket;
        wait_for_ticket(ticket);
        if (is_pending(ticket)) return CUDA_ERROR_OUT_OF_MEMORY;
    }
}

/* The smallest freed block that will do, or else a new one. */
static struct block choose_block(CUmemoryPool pool, size_t bytes, CUstream stream) {
    struct freed **best = NULL;
    for (struct freed **link = &pool->freed; *link; link = &(*link)->next) {
        size_t mapped_bytes = (*link)->block.mapped_bytes;
        if (mapped_bytes >= bytes && may_reuse(*link, stream) && (!best || mapped_bytes < (*best)->block.mapped_bytes))
            best = link;
    }
    if (!best) return (struct block){map_pages(bytes), bytes, bytes, POOLED, pool->device, .pool = pool};
    struct freed *chosen = *best;
    struct block block = chosen->block;
    block.bytes = bytes;
    *best = chosen->next;
    free(chosen);
    return block;
}

CUresult allocate_from_pool(CUmemoryPool pool, size_t bytes, CUstream stream, CUdeviceptr *address) {
    if (!pool) return CUDA_ERROR_NOT_SUPPORTED;
    REQUIRE(address && !pool->is_destroyed);
    calls.mallocAsync++;
    *address = 0;
    if (!bytes) return CUDA_SUCCESS;
    TRY(reserve(pool, bytes, stream));
    struct block block = choose_block(pool, bytes, stream);
    add_block(block);
    *address = block.address;
    pool->used_bytes += bytes;
    pool->used_high_bytes = larger(pool->used_high_bytes, pool->used_bytes);
    pool->reserved_high_bytes = larger(pool->reserved_high_bytes, pool->reserved_bytes);
    unmap_surplus(pool);
    return CUDA_SUCCESS;
}

void free_to_pool(struct block *block, CUstream stream) {
    struct block freed = remove_block(block);
    uint64_t ticket = stream ? enqueue((struct work){stream}) : 0;
    CUmemoryPool pool = freed.pool;
    pool->freed = NEW(struct freed, freed, stream, ticket, pool->freed);
    pool->used_bytes -= freed.bytes;
    if (pool->is_destroyed || !stream) trim(pool, pool->threshold_bytes);
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice ordinal) {
    ENTER_DEVICE(ordinal);
    return (*pool = default_pool(device)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice ordinal) {
    ENTER_DEVICE(ordinal);
    return (*pool = current_pool(device)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuDeviceSetMemPool(CUdevice ordinal, CUmemoryPool pool) {
    ENTER_DEVICE(ordinal);
    REQUIRE(pool && pool->device == device && !pool->is_on_host);
    device->current_pool = pool;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
    bool is_on_host = properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE;
    ENTER_DEVICE(is_on_host ? 0 : properties->location.id);
    if (!device->gpu.has_mempools) return CUDA_ERROR_NOT_SUPPORTED;
    *pool = new_pool(device);
    (*pool)->is_on_host = is_on_host;
    (*pool)->max_bytes = properties->maxSize;
    return CUDA_SUCCESS;
}

/* Blocks that are still in use stay until they are freed. */
CUresult cuMemPoolDestroy(CUmemoryPool pool) {
    ENTER;
    REQUIRE(pool && !pool->is_destroyed && pool != pool->device->default_pool);
    if (pool->device->current_pool == pool) pool->device->current_pool = NULL;
    pool->is_destroyed = true;
    trim(pool, pool->threshold_bytes = 0);
    return CUDA_SUCCESS;
}

#define ENTER_POOL \
    ENTER_HEALTHY; \
    note_unsafe_call(); \
    REQUIRE(pool && !pool->is_destroyed)

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t keep_bytes) {
    ENTER_POOL;
    trim(pool, keep_bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute which, void *value) {
    ENTER_POOL;
    cuuint64_t *bytes = value;
    switch (which) {
        case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: *bytes = pool->threshold_bytes; break;
        case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT: *bytes = pool->reserved_bytes; break;
        case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH: *bytes = pool->reserved_high_bytes; break;
        case CU_MEMPOOL_ATTR_USED_MEM_CURRENT: *bytes = pool->used_bytes; break;
        case CU_MEMPOOL_ATTR_USED_MEM_HIGH: *bytes = pool->used_high_bytes; break;
        default: *(int *)value = 1; /* every kind of reuse is allowed */
    }
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute which, void *value) {
    ENTER_POOL;
    if (which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) pool->threshold_bytes = *(cuuint64_t *)value;
    if (which == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) pool->reserved_high_bytes = pool->reserved_bytes;
    if (which == CU_MEMPOOL_ATTR_USED_MEM_HIGH) pool->used_high_bytes = pool->used_bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc *accesses, size_t count) {
    ENTER_POOL;
    return CUDA_SUCCESS;
}
