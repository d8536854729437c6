/* Memory that belongs to a context: plain, pitched, managed and pinned. */
#include <sys/mman.h>

#include "driver.h"

enum { PITCH_BYTES = 512 };

static bool is_charged(enum block_kind kind) { return kind == PLAIN || kind == MANAGED; }

static CUresult allocate(enum block_kind kind, size_t bytes, CUdeviceptr *address) {
    ENTER_CONTEXT;
    calls.malloc += kind == PLAIN;
    calls.mallocManaged += kind == MANAGED;
    REQUIRE(address && bytes);
    if (is_charged(kind)) TRY(charge(context->device, bytes));
    if (kind == PINNED) TRY(charge_pinned(context->device, bytes));
    *address = map_pages(bytes);
    add_block((struct block){*address, bytes, bytes, kind, context->device, context});
    return CUDA_SUCCESS;
}

void free_block(struct block *block) {
    struct block freed = remove_block(block);
    if (freed.kind != REGISTERED) munmap((void *)freed.address, freed.mapped_bytes);
    if (is_charged(freed.kind)) refund(freed.device, freed.bytes);
    if (freed.kind == PINNED) refund_pinned(freed.device, freed.bytes);
}

/* Frees the block that starts at the address, if its kind's bit is among `kinds`. */
static CUresult free_at(CUdeviceptr address, unsigned kinds) {
    ENTER_HEALTHY;
    if (!address) return CUDA_SUCCESS;
    struct block *block = block_at(address);
    /* As on a card, freeing a context's memory waits for all of its work. */
    if (block && block->context && block->kind != UNCHARGED) wait_for_context(block->context);
    block = block_at(address);
    REQUIRE(block && block->address == address && kinds & 1 << block->kind);
    calls.free += is_charged(block->kind) || block->kind == POOLED;
    if (block->kind == POOLED) free_to_pool(block, NULL);
    else free_block(block);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) { return allocate(PLAIN, bytes, address); }
CUresult cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned flags) {
    return allocate(MANAGED, bytes, address);
}
CUresult cuMemFree_v2(CUdeviceptr address) { return free_at(address, 1 << PLAIN | 1 << MANAGED | 1 << POOLED); }

CUresult cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height, unsigned element_bytes) {
    *pitch = (width + PITCH_BYTES - 1) / PITCH_BYTES * PITCH_BYTES;
    return allocate(PLAIN, *pitch * height, address);
}

/* Managed memory stays where it is, but no other kind takes a hint. */
CUresult cuMemAdvise_v2(CUdeviceptr address, size_t bytes, CUmem_advise advice, CUmemLocation location) {
    ENTER_HEALTHY;
    const struct block *block = block_at(address);
    REQUIRE(block && block->kind == MANAGED);
    return CUDA_SUCCESS;
}

/* Device addresses that cost nothing, for a stand-in's pool that has paid for them already. */
EXPORT CUresult fakeAllocateUncharged(CUdeviceptr *address, size_t bytes) {
    return allocate(UNCHARGED, bytes, address);
}
EXPORT CUresult fakeFreeUncharged(CUdeviceptr address) { return free_at(address, 1 << UNCHARGED); }

/* ---- Pinned RAM ---- */

CUresult cuMemHostAlloc(void **pages, size_t bytes, unsigned flags) {
    return allocate(PINNED, bytes, (CUdeviceptr *)pages);
}
CUresult cuMemAllocHost_v2(void **pages, size_t bytes) { return cuMemHostAlloc(pages, bytes, 0); }
CUresult cuMemFreeHost(void *pages) { return free_at((CUdeviceptr)pages, 1 << PINNED); }
CUresult cuMemHostUnregister(void *pages) { return free_at((CUdeviceptr)pages, 1 << REGISTERED); }

CUresult cuMemHostRegister_v2(void *pages, size_t bytes, unsigned flags) {
    ENTER_CONTEXT;
    REQUIRE(pages && bytes);
    if (block_at((CUdeviceptr)pages)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    add_block((struct block){(CUdeviceptr)pages, bytes, 0, REGISTERED, context->device, context});
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *address, void *pages, unsigned flags) {
    return cuPointerGetAttribute(address, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, (CUdeviceptr)pages);
}
