/* The driver meter: a library named libcuda.so.1 that charges each device allocation to an account, and holds it up at
 * the account's limit. It exports only the driver's functions that it meters. The loader finds all others in the real
 * driver, on which it depends, so a kernel launch never enters it. It needs no CUDA headers to build.
 */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

/* ---- accounts.c: limits, and waiting at them ---- */

#define ACCOUNT_FORMAT 0x33776f6c66757067 /* "gpuflow3" */
#define UNLIMITED_BYTES ((int64_t)1 << 62)
#define MAX_SHARES 240

/* One process's part of an account. Each has its own, so that the worker can write off what a dead one held. */
struct share {
    /* Rises before the driver allocates and falls after it has freed, so it never understates. */
    _Atomic int64_t reserved_bytes;
    /* The other way round, so it never overstates. */
    _Atomic int64_t held_bytes;
    /* In pinned RAM. It does not count against the limit. */
    _Atomic int64_t overflow_bytes;
    /* For its CUDA context. It counts against the limit, but is no part of the peak. */
    _Atomic int64_t context_bytes;
};

/* One attempt's allocations. It is a page that the worker shares with other processes; accounts.py has its twin. */
struct account {
    int64_t format;
    /* Written by the worker. */
    _Atomic int64_t limit_bytes;
    _Atomic int64_t other_bytes; /* what the attempt holds through another meter */
    _Atomic int64_t other_overflow_bytes;
    _Atomic int64_t context_bytes; /* what each other process than the worker pays for its context */
    _Atomic int64_t answers;
    _Atomic int64_t refused_bytes; /* the last answer refuses requests of this size or more; 0 refuses none */
    _Atomic int64_t may_overflow_bytes; /* the last answer lets one request of this size overflow, which clears it */
    _Atomic int64_t always_overflows;
    _Atomic int64_t is_closed;
    /* Written here. */
    _Atomic int64_t peak_bytes; /* of both tiers together */
    _Atomic int64_t device_peak_bytes;
    _Atomic int64_t most_overflow_bytes;
    _Atomic int64_t most_context_bytes;
    _Atomic int64_t was_refused;
    _Atomic int64_t request_bytes;   /* the largest that waits for an answer */
    _Atomic int64_t allocated_at_ns; /* of the latest allocation */
    _Atomic int64_t has_helpers;     /* a thread or process other than the task's own has allocated */
    _Atomic int64_t share_count;
    /* The path of a pipe that wakes the worker. */
    char bell[64];
    /* The first is the worker's. Any other process holds a record lock on the byte at its share's index. */
    struct share shares[MAX_SHARES];
};

struct payer {
    struct account *account;
    struct share *share;
};

/* Its `context_bytes` is the measured size of a context in a worker, and 0 in any other process. */
extern EXPORTED struct account gpuflow_unattributed;

/* Where a block is to come from. account.py has its twin. */
enum tier { NOWHERE, DEVICE, PINNED_RAM };

struct payer current_payer(void);
/* These two may block. Only the device's bytes are reserved. */
enum tier reserve(struct payer payer, int64_t size_bytes);
bool reserve_context(struct payer payer);
/* Once a block is in its payer's share. */
void note_allocation(struct payer payer);
/* Trims the pools, and has the worker that answers for this payer, if any, empty its other caches. */
void ask_for_caches(struct payer payer);
/* Around any wait: the worker's Python code must go on, and some libraries allocate and free with the GIL held. */
void *release_gil(void);
void restore_gil(void *thread_state);

/* ---- blocks.c: which account pays for each live allocation ---- */

enum block_kind { PLAIN, MANAGED, STREAM_ORDERED, PHYSICAL, MAPPING, SUBALLOCATED, CONTEXT };

struct block {
    enum block_kind kind;
    /* A physical block's or a context's handle, a suballocated one's serial number, or else its address. */
    uint64_t key;
    int64_t size_bytes;
    struct payer payer;
    enum tier tier;
    /* The one whose end frees it, if there is one. */
    void *context;
    /* Of a physical block, its handles and mappings. Of a mapping, the handle that it maps. */
    int64_t references;
    uint64_t handle;
    struct block *previous, *next;
};

/* Takes over the reservation. A block whose account has closed meanwhile is unattributed. */
void record_block(struct block fields);
/* Call it before the driver frees, since another thread may be given the same address at once. NULL if unknown. */
struct block *begin_free(enum block_kind kind, uint64_t key);
void end_free(struct block *block, bool was_freed);
/* Whether the address is anywhere in a block that has overflowed, and if so, a copy of that block. */
bool has_overflowed(uint64_t address, struct block *found);
/* A physical block lives until every handle to it is released and every mapping of it is gone. */
void retain_physical(uint64_t handle);
void release_physical(uint64_t handle);
void record_mapping(uint64_t address, int64_t size_bytes, uint64_t handle);
void release_mappings(uint64_t address, int64_t size_bytes);
void release_context(void *context);
/* What this process holds for the account becomes unattributed. */
EXPORTED void gpuflow_disown(struct account *account);
void forget_blocks(void);

/* On the device and in no pool, for every account in this process. */
extern _Atomic int64_t direct_bytes;

/* ---- entry_points.c: the driver's functions ---- */

EXPORTED void gpuflow_trim_pools(void);
