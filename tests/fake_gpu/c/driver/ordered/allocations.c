/* Allocating and freeing in a stream's order. */
#include "../driver.h"

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream stream) {
    ENTER_STREAM(stream);
    return allocate_from_pool(current_pool(stream->context->device), bytes, stream, address);
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t bytes, CUmemoryPool pool, CUstream stream) {
    ENTER_STREAM(stream);
    REQUIRE(pool);
    return allocate_from_pool(pool, bytes, stream, address);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    ENTER_STREAM(stream);
    if (!address) return CUDA_SUCCESS;
    calls.freeAsync++;
    struct block *block = block_at(address);
    if (block && block->kind == PLAIN) wait_for_stream(stream);
    block = block_at(address);
    REQUIRE(block && block->address == address && (block->kind == POOLED || block->kind == PLAIN));
    if (block->kind == POOLED) free_to_pool(block, stream);
    else free_block(block);
    return CUDA_SUCCESS;
}
