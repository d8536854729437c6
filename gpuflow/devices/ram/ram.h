/* What the parts of `_numpy_account` that serve the audit of RAM share. Any thread may call these, without the GIL. */
#include <Python.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Resident memory is not read more finely than this. The kernel itself counts it in batches. */
#define GRAIN_BYTES ((int64_t)256 << 10)
/* A block of this size goes back to the kernel when it is freed. */
#define RETURNED_FROM_BYTES ((int64_t)1 << 20)

/* ---- pages.c: how much of the process's resident memory NumPy's metered blocks explain ---- */

typedef struct Pages Pages;

typedef struct {
    /* Anonymous resident memory outside the blocks lies between these. */
    int64_t least_bytes, most_bytes;
    /* All that is resident, without mapped files and with them. */
    int64_t anonymous_bytes, total_bytes;
    /* In blocks that malloc may keep when they are freed. */
    int64_t small_bytes;
    /* In all the larger blocks that have ever been freed. */
    int64_t returned_bytes;
} Residency;

/* The calling thread's count of the bytes that it may have touched in blocks, if it is sampled. */
extern _Thread_local _Atomic int64_t *touched_by_thread;

void pages_start(void);
/* A block has come from malloc. What this returns, even NULL, goes to `pages_remove`. */
Pages *pages_add(void *start, int64_t bytes);
/* Call these before and after the block is freed or resized. */
void pages_remove(Pages *pages, int64_t bytes);
void pages_removed(Pages *pages, int64_t bytes);
/* Let the kernel have the pages of a block that is about to be freed. */
void pages_discard(void *start, int64_t bytes);
/* Of the blocks, what had not been written to when they were last looked at. */
int64_t pages_untouched_bytes(void);
/* The blocks are looked at only if the answer would not be `expected_bytes`. False without procfs. */
bool pages_read(int64_t expected_bytes, Residency *residency);

/* ---- sampler.c ---- */

int sampler_add_to(PyObject *module);
