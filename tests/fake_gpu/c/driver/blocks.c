/* Every address that the driver knows, in order, and what callers may ask about one. */
#include <sys/mman.h>

#include "driver.h"

static struct block *blocks;
static size_t count, room;

CUdeviceptr map_pages(size_t bytes) {
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) {
        perror("fake GPU: mmap");
        abort();
    }
    return (CUdeviceptr)pages;
}

static size_t count_up_to(CUdeviceptr address) {
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (blocks[middle].address <= address) low = middle + 1;
        else high = middle;
    }
    return low;
}

void add_block(struct block block) {
    if (count == room) blocks = reallocarray(blocks, room = 2 * room + 64, sizeof block);
    size_t at = count_up_to(block.address);
    memmove(&blocks[at + 1], &blocks[at], (count++ - at) * sizeof block);
    blocks[at] = block;
}

struct block *block_at(CUdeviceptr address) {
    size_t before = count_up_to(address);
    return before && address - blocks[before - 1].address < blocks[before - 1].bytes ? &blocks[before - 1] : NULL;
}

struct block remove_block(struct block *block) {
    struct block removed = *block;
    memmove(block, block + 1, (&blocks[--count] - block) * sizeof *block);
    return removed;
}

struct block *any_block_of(CUcontext context) {
    for (size_t at = count; at--;)
        if (blocks[at].context == context) return &blocks[at];
    return NULL;
}

#define PUT(type, answer)            \
    *(type *)value = (type)(answer); \
    return CUDA_SUCCESS

/* An unknown address has a block of zeros. */
static CUresult describe(const struct block *block, CUdeviceptr address, CUpointer_attribute which, void *value) {
    bool is_known = block->bytes, is_host = block->kind == PINNED || block->kind == REGISTERED;
    is_host |= block->kind == MAPPED && is_in_ram(block->physical);
    switch (which) {
        case CU_POINTER_ATTRIBUTE_CONTEXT: PUT(CUcontext, block->context);
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            PUT(unsigned, is_host ? CU_MEMORYTYPE_HOST : is_known * CU_MEMORYTYPE_DEVICE);
        case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: PUT(CUdeviceptr, is_known ? address : 0);
        case CU_POINTER_ATTRIBUTE_HOST_POINTER: PUT(CUdeviceptr, is_host || block->kind == MANAGED ? address : 0);
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: PUT(unsigned, block->kind == MANAGED);
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: PUT(int, is_known ? block->device->ordinal : CU_DEVICE_INVALID);
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: PUT(CUdeviceptr, block->address);
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE: PUT(size_t, block->bytes);
        case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: PUT(CUmemoryPool, block->pool);
        default: return CUDA_ERROR_NOT_SUPPORTED;
    }
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
    ENTER_HEALTHY;
    const struct block *block = block_at(address);
    REQUIRE(block);
    return describe(block, address, which, value);
}

CUresult cuPointerGetAttributes(unsigned number, CUpointer_attribute *which, void **values, CUdeviceptr address) {
    ENTER_HEALTHY;
    const struct block unknown = {0}, *block = block_at(address) ?: &unknown;
    for (unsigned at = 0; at < number; at++) TRY(describe(block, address, which[at], values[at]));
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *start, size_t *bytes, CUdeviceptr address) {
    ENTER_HEALTHY;
    const struct block *block = block_at(address);
    /* CUDA's manual promises no answer for pinned RAM. */
    if (!block || block->kind == PINNED) return CUDA_ERROR_NOT_FOUND;
    if (start) *start = block->address;
    if (bytes) *bytes = block->bytes;
    return CUDA_SUCCESS;
}
