/* Which account pays for each live allocation. The lock is never held across a call to the driver, or a wait. */
#define _GNU_SOURCE
#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "meter.h"

_Atomic int64_t direct_bytes;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* Every block is in both: the tree to be found, the list to be walked. */
static void *tree;
static struct block *list;

/* How many blocks have overflowed. While there are none, a question about a pointer takes no lock. */
static _Atomic int64_t overflow_count;

/* Keys are addresses, handles or serial numbers, and only those of one sort can be compared. */
static int key_sort(const struct block *block) {
    return block->kind == PHYSICAL || block->kind == SUBALLOCATED || block->kind == CONTEXT ? block->kind : PLAIN;
}

static uint64_t end_key(const struct block *block) {
    return block->key + (key_sort(block) == PLAIN && block->size_bytes ? block->size_bytes : 1);
}

/* Blocks that overlap are equal, so that any address in a block finds it. */
static int compare(const void *left, const void *right) {
    const struct block *a = left, *b = right;
    return key_sort(a) != key_sort(b) ? key_sort(a) - key_sort(b) : (a->key >= end_key(b)) - (b->key >= end_key(a));
}

static struct block *overlapping(const struct block *block) {
    struct block **found = tfind(block, &tree, compare);
    return found ? *found : NULL;
}

static struct block *find(enum block_kind kind, uint64_t key) {
    return overlapping(&(struct block){.kind = kind, .key = key});
}

static void unlist(struct block *block) {
    tdelete(block, &tree, compare);
    overflow_count -= block->tier == PINNED_RAM;
    *(block->previous ? &block->previous->next : &list) = block->next;
    if (block->next) block->next->previous = block->previous;
}

static void add(const struct block *block, int64_t reserved_bytes, int64_t held_bytes) {
    if (block->kind == MAPPING) return;
    if (block->tier == PINNED_RAM) {
        block->payer.share->overflow_bytes += reserved_bytes;
        return;
    }
    block->payer.share->reserved_bytes += reserved_bytes;
    block->payer.share->held_bytes += held_bytes;
    if (block->kind != STREAM_ORDERED && block->kind != SUBALLOCATED) direct_bytes += held_bytes;
}

static void drop(struct block *block) {
    unlist(block);
    add(block, -block->size_bytes, -block->size_bytes);
    free(block);
}

static void enlist(struct block *block) {
    /* The driver gives out no key twice, so one that is still here was freed in a way that is not metered. */
    for (struct block *stale; (stale = overlapping(block));) drop(stale);
    tsearch(block, &tree, compare);
    overflow_count += block->tier == PINNED_RAM;
    block->previous = NULL;
    if ((block->next = list)) list->previous = block;
    list = block;
}

static struct block *copy_of(struct block fields) {
    struct block *block = malloc(sizeof *block);
    if (block) *block = fields;
    return block;
}

static void disown(struct block *block) {
    struct block owed = *block;
    block->payer = (struct payer){&gpuflow_unattributed, gpuflow_unattributed.shares};
    add(block, block->size_bytes, block->size_bytes);
    add(&owed, -block->size_bytes, -block->size_bytes);
}

void record_block(struct block fields) {
    struct block *block = copy_of(fields);
    if (!block) {
        if (fields.tier == DEVICE) fields.payer.share->reserved_bytes -= fields.size_bytes;
        return;
    }
    pthread_mutex_lock(&lock);
    enlist(block);
    add(block, block->tier == DEVICE ? 0 : block->size_bytes, block->size_bytes);
    note_allocation(block->payer);
    if (block->payer.account->is_closed) disown(block);
    pthread_mutex_unlock(&lock);
}

struct block *begin_free(enum block_kind kind, uint64_t key) {
    pthread_mutex_lock(&lock);
    struct block *block = find(kind, key);
    if (block && (block->key != key || block->kind == MAPPING)) block = NULL;
    if (block) {
        unlist(block);
        add(block, 0, -block->size_bytes);
    }
    pthread_mutex_unlock(&lock);
    return block;
}

void end_free(struct block *block, bool was_freed) {
    if (!block) return;
    if (was_freed) {
        add(block, -block->size_bytes, 0);
        free(block);
        return;
    }
    pthread_mutex_lock(&lock);
    enlist(block);
    add(block, 0, block->size_bytes);
    pthread_mutex_unlock(&lock);
}

bool has_overflowed(uint64_t address, struct block *found) {
    if (!overflow_count) return false;
    pthread_mutex_lock(&lock);
    struct block *block = find(PLAIN, address);
    if (block && block->kind == MAPPING) block = find(PHYSICAL, block->handle);
    bool has = block && block->tier == PINNED_RAM;
    if (has) *found = *block;
    pthread_mutex_unlock(&lock);
    return has;
}

static void add_references(uint64_t handle, int count) {
    struct block *block = find(PHYSICAL, handle);
    if (block && !(block->references += count)) drop(block);
}

void retain_physical(uint64_t handle) {
    pthread_mutex_lock(&lock);
    add_references(handle, +1);
    pthread_mutex_unlock(&lock);
}

void release_physical(uint64_t handle) {
    pthread_mutex_lock(&lock);
    add_references(handle, -1);
    pthread_mutex_unlock(&lock);
}

void record_mapping(uint64_t address, int64_t size_bytes, uint64_t handle) {
    struct block *mapping = copy_of((struct block){MAPPING, address, size_bytes, .handle = handle});
    if (!mapping) return;
    pthread_mutex_lock(&lock);
    enlist(mapping);
    add_references(handle, +1);
    pthread_mutex_unlock(&lock);
}

/* One call may unmap several adjacent mappings. */
void release_mappings(uint64_t address, int64_t size_bytes) {
    pthread_mutex_lock(&lock);
    struct block *mapping;
    for (uint64_t at = address; at < address + size_bytes && (mapping = find(MAPPING, at));) {
        if (mapping->kind != MAPPING) break;
        at += mapping->size_bytes;
        add_references(mapping->handle, -1);
        drop(mapping);
    }
    pthread_mutex_unlock(&lock);
}

void release_context(void *context) {
    pthread_mutex_lock(&lock);
    for (struct block *block = list, *next; context && block; block = next) {
        next = block->next;
        if (block->context == context) drop(block);
    }
    pthread_mutex_unlock(&lock);
}

void gpuflow_disown(struct account *account) {
    pthread_mutex_lock(&lock);
    for (struct block *block = list; block; block = block->next)
        if (block->payer.account == account) disown(block);
    pthread_mutex_unlock(&lock);
}

/* After a fork: the child holds none of its parent's device memory. */
void forget_blocks(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    tree = list = NULL;
    direct_bytes = overflow_count = 0;
    gpuflow_unattributed.shares[0] = (struct share){0};
}
