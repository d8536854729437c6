/* Copies and memsets. */
#include <sys/mman.h>
#include <unistd.h>

#include "../driver.h"

static void run_copy(const struct work *work) { memmove(work->to, work->from, work->count); }

/* A mapped range may go on into its neighbour. */
static bool overruns(CUdeviceptr address, size_t bytes) {
    const struct block *block = block_at(address);
    return block && block->kind != MAPPED && bytes > block->address + block->bytes - address;
}

static CUresult copy(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream, bool waits) {
    ENTER_STREAM(stream);
    if (!bytes) return CUDA_SUCCESS;
    REQUIRE(to && from && !overruns(to, bytes) && !overruns(from, bytes));
    /* The caller may reuse pageable memory as soon as the call returns. */
    waits |= !block_at(to) || !block_at(from);
    uint64_t ticket = enqueue((struct work){stream, run_copy, (void *)to, (void *)from, bytes});
    if (waits) wait_for_ticket(ticket);
    return check_health();
}

#define COPY(name, asynchronous_name, To, From)                                   \
    CUresult name(To to, From from, size_t bytes) {                               \
        return copy((CUdeviceptr)to, (CUdeviceptr)from, bytes, NULL, true);       \
    }                                                                             \
    CUresult asynchronous_name(To to, From from, size_t bytes, CUstream stream) { \
        return copy((CUdeviceptr)to, (CUdeviceptr)from, bytes, stream, false);    \
    }

COPY(cuMemcpy, cuMemcpyAsync, CUdeviceptr, CUdeviceptr)
COPY(cuMemcpyHtoD, cuMemcpyHtoDAsync, CUdeviceptr, const void *)
COPY(cuMemcpyDtoH, cuMemcpyDtoHAsync, void *, CUdeviceptr)
COPY(cuMemcpyDtoD, cuMemcpyDtoDAsync, CUdeviceptr, CUdeviceptr)

static CUresult copy_rows(const CUDA_MEMCPY2D *rows, CUstream stream, bool waits) {
    CUdeviceptr to = rows->dstMemoryType == CU_MEMORYTYPE_HOST ? (CUdeviceptr)rows->dstHost : rows->dstDevice;
    CUdeviceptr from = rows->srcMemoryType == CU_MEMORYTYPE_HOST ? (CUdeviceptr)rows->srcHost : rows->srcDevice;
    for (size_t row = 0; row < rows->Height; row++)
        TRY(copy(to + (rows->dstY + row) * rows->dstPitch + rows->dstXInBytes,
                 from + (rows->srcY + row) * rows->srcPitch + rows->srcXInBytes, rows->WidthInBytes, stream, waits));
    return CUDA_SUCCESS;
}

CUresult cuMemcpy2D(const CUDA_MEMCPY2D *rows) { return copy_rows(rows, NULL, true); }
CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *rows, CUstream stream) { return copy_rows(rows, stream, false); }

static void run_fill(const struct work *work) {
    if (work->width == 1) memset(work->to, work->value, work->count);
    else
        for (size_t at = 0; at < work->count; at++) memcpy(work->to + at * work->width, &work->value, work->width);
}

/* Whole private pages are dropped instead, so that an array of zeros costs no RAM. */
static void run_clear(const struct work *work) {
    size_t page_bytes = getpagesize(), bytes = work->count * work->width,
           head_bytes = -(uintptr_t)work->to % page_bytes;
    if (head_bytes > bytes) head_bytes = bytes;
    size_t body_bytes = (bytes - head_bytes) / page_bytes * page_bytes;
    memset(work->to, 0, head_bytes);
    madvise(work->to + head_bytes, body_bytes, MADV_DONTNEED);
    memset(work->to + head_bytes + body_bytes, 0, bytes - head_bytes - body_bytes);
}

static CUresult fill(CUdeviceptr to, unsigned value, size_t width, size_t count, CUstream stream) {
    ENTER_STREAM(stream);
    if (!count) return CUDA_SUCCESS;
    const struct block *block = block_at(to);
    REQUIRE(block && !overruns(to, count * width));
    bool is_private = block->kind != MAPPED && block->kind != REGISTERED;
    enqueue((struct work){stream, !value && is_private ? run_clear : run_fill, (void *)to, NULL, count, width, value});
    return CUDA_SUCCESS;
}

#define FILL(name, asynchronous_name, Value)                                                                        \
    CUresult name(CUdeviceptr to, Value value, size_t count) { return fill(to, value, sizeof value, count, NULL); } \
    CUresult asynchronous_name(CUdeviceptr to, Value value, size_t count, CUstream stream) {                        \
        return fill(to, value, sizeof value, count, stream);                                                        \
    }

FILL(cuMemsetD8, cuMemsetD8Async, unsigned char)
FILL(cuMemsetD16, cuMemsetD16Async, unsigned short)
FILL(cuMemsetD32, cuMemsetD32Async, unsigned)
