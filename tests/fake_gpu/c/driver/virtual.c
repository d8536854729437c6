/* Virtual memory. A handle's pages are shared ones, so that each of its mappings shows the same bytes. */
#include <sys/mman.h>

#include "driver.h"

enum { GRANULE_BYTES = 2 << 20, RESERVATION = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE };

struct physical {
    void *pages;
    size_t bytes;
    CUmemAllocationProp properties;
    struct device *device;
    /* It lives until both are zero. */
    unsigned references, mappings;
    struct physical *next;
};

static struct physical *living;

static bool is_on_device(const CUmemAllocationProp *properties) {
    return properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
}

bool is_in_ram(const struct physical *physical) { return !is_on_device(&physical->properties); }

/* The machine has one NUMA node. */
static bool suits_ram(const CUmemAllocationProp *properties) {
    if (properties->allocFlags.compressionType || properties->allocFlags.gpuDirectRDMACapable) return false;
    if (properties->location.type == CU_MEM_LOCATION_TYPE_HOST) return !properties->requestedHandleTypes;
    return properties->location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA && properties->location.id == 0;
}

static struct physical *referred_to(CUmemGenericAllocationHandle handle) {
    struct physical *each = living;
    while (each && each != (struct physical *)handle) each = each->next;
    return each && each->references ? each : NULL;
}

static void free_if_unused(struct physical *physical) {
    if (physical->references || physical->mappings) return;
    struct physical **link = &living;
    while (*link != physical) link = &(*link)->next;
    *link = physical->next;
    munmap(physical->pages, physical->bytes);
    (is_in_ram(physical) ? refund_pinned : refund)(physical->device, physical->bytes);
    free(physical);
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    *bytes = GRANULE_BYTES;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    ENTER_HEALTHY;
    REQUIRE(bytes && bytes % GRANULE_BYTES == 0);
    if (alignment < GRANULE_BYTES) alignment = GRANULE_BYTES;
    char *pages = mmap(NULL, bytes + alignment, PROT_NONE, RESERVATION, -1, 0);
    if (pages == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    size_t before_bytes = -(uintptr_t)pages % alignment;
    munmap(pages, before_bytes);
    munmap(pages + before_bytes + bytes, alignment - before_bytes);
    *address = (CUdeviceptr)pages + before_bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
    ENTER;
    REQUIRE(!block_at(address) && !munmap((void *)address, bytes));
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    ENTER_DEVICE(is_on_device(properties) ? properties->location.id : 0);
    TRY(check_health());
    calls.memCreate++;
    REQUIRE(bytes && bytes % GRANULE_BYTES == 0);
    if (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) return CUDA_ERROR_NOT_PERMITTED;
    REQUIRE(is_on_device(properties) || suits_ram(properties));
    TRY((is_on_device(properties) ? charge : charge_pinned)(device, bytes));
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) abort();
    living = NEW(struct physical, pages, bytes, *properties, device, .references = 1, .next = living);
    *handle = (CUmemGenericAllocationHandle)living;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER;
    struct physical *physical = referred_to(handle);
    REQUIRE(physical);
    physical->references--;
    free_if_unused(physical);
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    ENTER;
    struct block *block = block_at((CUdeviceptr)address);
    REQUIRE(block && block->kind == MAPPED);
    block->physical->references++;
    *handle = (CUmemGenericAllocationHandle)block->physical;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties, CUmemGenericAllocationHandle handle) {
    ENTER;
    struct physical *physical = referred_to(handle);
    REQUIRE(physical);
    *properties = physical->properties;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    ENTER_HEALTHY;
    struct physical *physical = referred_to(handle);
    REQUIRE(physical && !offset && bytes && bytes <= physical->bytes && address % GRANULE_BYTES == 0);
    REQUIRE(!block_at(address));
    /* With an old size of zero, mremap makes a second view. */
    REQUIRE(mremap(physical->pages, 0, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, (void *)address) != MAP_FAILED);
    physical->mappings++;
    add_block((struct block){address, bytes, bytes, MAPPED, physical->device, .physical = physical});
    return CUDA_SUCCESS;
}

/* One call may unmap several neighbours, but no part of one. */
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    ENTER;
    CUdeviceptr end = address + bytes;
    struct block *block;
    for (CUdeviceptr at = address; at < end; at += block->bytes)
        REQUIRE((block = block_at(at)) && block->kind == MAPPED && block->address == at && at + block->bytes <= end);
    while (address < end) {
        struct block unmapped = remove_block(block_at(address));
        mmap((void *)address, unmapped.bytes, PROT_NONE, RESERVATION | MAP_FIXED, -1, 0);
        unmapped.physical->mappings--;
        free_if_unused(unmapped.physical);
        address += unmapped.bytes;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *accesses, size_t count) {
    ENTER_HEALTHY;
    REQUIRE(block_at(address));
    return CUDA_SUCCESS;
}
