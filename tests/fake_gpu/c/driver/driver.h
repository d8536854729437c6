/* What the driver's files share. One lock guards all of a process's state, and is let go only to run or await work. */
#pragma once
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "../machine.h"

#define TRY(call)                    \
    do {                             \
        CUresult status_ = (call);   \
        if (status_) return status_; \
    } while (0)
#define REQUIRE(condition) TRY((condition) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE)
#define NEW(type, ...) ((type *)memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))
/* Exports `function` under the name of another version too. */
#define ALSO_AS(symbol, function) \
    EXPORT extern __typeof__(function) also_##symbol __asm__(#symbol) __attribute__((alias(#function)))

/* ---- process.c ---- */

extern pthread_mutex_t driver_mutex;
extern bool is_poisoned;
extern struct calls {
    uint64_t malloc, mallocManaged, free, mallocAsync, freeAsync, memCreate, trim;
    uint64_t streamSynchronize, deviceSynchronize, launchKernel, contextCreate, unsafeForCaptures;
} calls;

void note_unsafe_call(void);
void unlock_driver(int *unused);
CUresult check_started(void);
CUresult check_health(void);

#define LOCK __attribute__((cleanup(unlock_driver))) int locked_ = pthread_mutex_lock(&driver_mutex)
/* Every entry point begins with one of these. */
#define ENTER \
    LOCK;     \
    TRY(check_started())
#define ENTER_HEALTHY \
    ENTER;            \
    TRY(check_health())
#define ENTER_DEVICE(ordinal) \
    ENTER;                    \
    struct device *device;    \
    TRY(find_device(ordinal, &device))
#define ENTER_CONTEXT  \
    ENTER_HEALTHY;     \
    CUcontext context; \
    TRY(current_context(&context))
#define ENTER_STREAM(stream) \
    ENTER_HEALTHY;           \
    TRY(resolve_stream(&stream, DEFAULT_STREAM))

/* The files in `ordered/` are compiled twice. The second time, cuda.h gives their functions the per-thread names. */
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
#define DEFAULT_STREAM CU_STREAM_PER_THREAD
#else
#define DEFAULT_STREAM CU_STREAM_LEGACY
#endif

/* ---- devices.c ---- */

struct device {
    int ordinal;
    /* As it was when the driver started. */
    struct gpu gpu;
    struct holder *holder;
    CUcontext primary;
    CUmemoryPool default_pool, current_pool;
};

CUresult find_devices(void);
CUresult find_device(int ordinal, struct device **device);

/* ---- budget.c ---- */

/* Takes the bytes from the card if it has them. `charge` also counts a refusal. */
bool try_charge(struct device *device, size_t bytes);
CUresult charge(struct device *device, size_t bytes);
void refund(struct device *device, size_t bytes);
/* The same for pinned RAM, of which the whole machine has one budget. */
CUresult charge_pinned(struct device *device, size_t bytes);
void refund_pinned(struct device *device, size_t bytes);
CUresult charge_context(struct device *device);
void refund_context(struct device *device);

/* ---- contexts.c ---- */

struct CUctx_st {
    struct device *device;
    bool is_active;
    unsigned flags, retains;
    /* The legacy stream, and the per-thread ones after it. */
    CUstream default_streams;
};

CUresult current_context(CUcontext *context);

/* ---- blocks.c ---- */

enum block_kind { PLAIN, MANAGED, POOLED, MAPPED, UNCHARGED, PINNED, REGISTERED };

struct block {
    CUdeviceptr address;
    /* A pool may hand out a larger mapping than was asked for. */
    size_t bytes, mapped_bytes;
    enum block_kind kind;
    struct device *device;
    /* Whichever of these owns it. */
    CUcontext context;
    CUmemoryPool pool;
    struct physical *physical;
};

CUdeviceptr map_pages(size_t bytes);
void add_block(struct block block);
/* The block that has the address anywhere in it, or NULL. It is valid until the next change. */
struct block *block_at(CUdeviceptr address);
struct block remove_block(struct block *block);
struct block *any_block_of(CUcontext context);

/* ---- memory.c ---- */

void free_block(struct block *block);

/* ---- virtual.c ---- */

bool is_in_ram(const struct physical *physical);

/* ---- pools.c ---- */

CUmemoryPool current_pool(struct device *device);
CUresult allocate_from_pool(CUmemoryPool pool, size_t bytes, CUstream stream, CUdeviceptr *address);
/* With no stream, the block is free at once. */
void free_to_pool(struct block *block, CUstream stream);
void trim_pools_to_thresholds(void);

/* ---- streams.c ---- */

struct CUstream_st {
    CUcontext context;
    unsigned flags;
    int priority;
    /* Of a per-thread stream. */
    pid_t thread;
    CUstream next;
};

struct CUevent_st {
    uint64_t ticket;
    double reached_at_ms;
};

/* Replaces a default stream's handle with the stream itself. */
CUresult resolve_stream(CUstream *stream, CUstream default_stream);

/* ---- queue.c ---- */

struct work {
    CUstream stream;
    /* NULL for a mere mark in the stream. */
    void (*run)(const struct work *);
    void *to, *from;
    size_t count, width;
    unsigned value;
    /* The ticket of work in any stream that must come first. */
    uint64_t after;
    /* A test's kernel, which waits until it is waited for. */
    bool is_lazy;

    uint64_t ticket;
    bool is_running;
    struct work *next;
};

/* These four may let go of the lock. */
uint64_t enqueue(struct work work);
void wait_for_ticket(uint64_t ticket);
void wait_for_stream(CUstream stream);
void wait_for_context(CUcontext context);
bool is_pending(uint64_t ticket);
bool is_busy(CUstream stream);
bool is_anything_pending(void);
/* How every call that synchronises ends. */
CUresult synchronised(void);
