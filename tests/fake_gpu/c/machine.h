/* The machine's state: one file that all of its processes map. `state.py` has the same layout. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#define EXPORT __attribute__((visibility("default")))
#define LENGTH(array) (sizeof(array) / sizeof *(array))

enum { CUDA_VERSION_NUMBER = 13000, CAPABILITY_MAJOR = 9, CAPABILITY_MINOR = 0, FIRST_BUS = 0x3B, MAX_GPUS = 64 };

/* A card, or one of its MIG instances, which follow it. */
struct gpu {
    char uuid[48], model[48];
    int64_t card, is_instance, total_bytes, speed, forbidden, has_gpm, has_mempools, mig_mode, exclusive_process;
    int64_t high_water_bytes, refusals;
};

/* What one process has of one GPU. */
struct holder {
    char uuid[48];
    int64_t pid, bytes, contexts, pinned_bytes;
};

struct failure {
    char function[64];
    int64_t code;
};

struct machine {
    int64_t mps, in_container, cuda_is_broken, context_bytes, power_w, pinnable_bytes;
    int64_t gpu_count, foreign_count, failure_count, holder_count;
    struct gpu gpus[MAX_GPUS];
    struct holder foreign[64];
    struct failure failures[64];
    /* Holder n lives for as long as byte n of the file is locked, so the kernel ends it with its process. */
    struct holder holders[256];
};

/* NULL where the environment names no machine. */
struct machine *lock_machine(void);
void unlock_machine(struct machine **machine);
#define WITH_MACHINE __attribute__((cleanup(unlock_machine))) struct machine *machine = lock_machine()

/* These need the lock. */
struct gpu *find_gpu(const char *uuid);
struct holder *add_holder(const char *uuid);
void forget_dead_holders(void);
int64_t used_bytes(const struct gpu *gpu);
/* Fills `found`, which has room for MAX_PROCESSES, and returns their number. */
unsigned processes_on(const struct gpu *gpu, const struct holder **found);
enum { MAX_PROCESSES = 64 + 256 };
