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

#define ACCOUNT_FORMAT 0x32776f6c66757067 /* "gpuflow2" */
#define UNLIMITED_BYTES ((int64_t)1 << 62)
#define MAX_SHARES 240 /* as many as fit in one page */

/* One process's part of an account. Each has its own, so that the worker can write off what a dead one held. */
struct share {
    /* Rises before the driver allocates and falls after it has freed, so it never understates. */
    _Atomic int64_t reserved_bytes;
    /* The other way round, so it never overstates. */
    _Atomic int64_t held_bytes;
};

/* One attempt's allocations. It is a page that the worker shares with other processes; accounts.py has its twin. */
struct account {
    int64_t format;
    /* Written by the worker. */
    _Atomic int64_t limit_bytes;
    _Atomic int64_t other_bytes; /* what the attempt holds through another meter */
    _Atomic int64_t answers;
    _Atomic int64_t refused_bytes; /* the last answer refuses requests of this size or more; 0 refuses none */
    _Atomic int64_t is_closed;
    _Atomic int64_t may_not_wait; /* whatever would wait is refused */
    /* Written here. */
    _Atomic int64_t peak_bytes;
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

extern EXPORTED struct account gpuflow_unattributed;

struct payer current_payer(void);
/* May block. False if the allocation is refused. */
bool reserve(struct payer payer, int64_t size_bytes);
void confirm(struct payer payer, int64_t size_bytes);
/* Trims the pools, and has the worker that answers for this payer, if any, empty its other caches. */
void ask_for_caches(struct payer payer);

/* ---- blocks.c: which account pays for each live allocation ---- */

enum block_kind { PLAIN, STREAM_ORDERED, PHYSICAL, MAPPING, SUBALLOCATED };

struct block;

/* Takes over the reservation. `context` is the one whose end frees the block, if there is one. A block whose account
 * has closed meanwhile is unattributed. */
void record_block(enum block_kind kind, uint64_t key, int64_t size_bytes, struct payer payer, void *context);
/* Call it before the driver frees, since another thread may be given the same address at once. NULL if unknown. */
struct block *begin_free(enum block_kind kind, uint64_t key);
void end_free(struct block *block, bool was_freed);
/* A physical block lives until every handle to it is released and every mapping of it is gone. */
void retain_physical(uint64_t handle);
void release_physical(uint64_t handle);
void record_mapping(uint64_t address, int64_t size_bytes, uint64_t handle);
void release_mappings(uint64_t address, int64_t size_bytes);
void release_context(void *context);
/* What this process holds for the account becomes unattributed. */
EXPORTED void gpuflow_disown(struct account *account);
void forget_blocks(void);

/* In the plain and physical blocks of every account in this process. */
extern _Atomic int64_t direct_bytes;

/* ---- entry_points.c: the driver's functions ---- */

EXPORTED void gpuflow_trim_pools(void);
