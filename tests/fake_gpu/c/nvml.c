/* NVML. No wheel has its header, so the structures are declared here. A device's handle is its `struct gpu`. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "machine.h"

enum { SUCCESS, INVALID_ARGUMENT = 2, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6, INSUFFICIENT_SIZE, NO_DRIVER = 9 };
enum { NO_FABRIC, EXCLUSIVE_PROCESS = 3, FP64_METRIC = 11 };
enum { HOST_PID_OFFSET = 5000000, MAX_INSTANCES = 7, UTILISATION_PERCENT = 40 };

struct memory { uint64_t total, free, used; };
struct memory_v2 { unsigned version; uint64_t total, reserved, free, used; };
struct pci { char short_id[16]; unsigned domain, bus, device, device_id, subsystem_id; char id[32]; };
struct process_v1 { unsigned pid; uint64_t bytes; };
struct process { struct process_v1 v1; unsigned gpu_instance, compute_instance; };
struct fabric { unsigned version; char cluster[16]; unsigned status, clique; unsigned char state; };
struct gpm_support { unsigned version, is_supported; };
struct metric { unsigned id, status; double value; char *names[3]; };
struct metrics { unsigned version, count; void *samples[2]; struct metric each[]; };

/* The error that the test has asked of a function, in any of its versions. */
static int failure_of(const struct machine *machine, const char *function) {
    if (!machine) return NO_DRIVER;
    const char *name = function + strlen("nvml");
    size_t length = strcspn(name, "_");
    int code = SUCCESS;
    for (const struct failure *each = machine->failures; each < machine->failures + machine->failure_count; each++) {
        if (strlen(each->function) == length && !strncmp(each->function, name, length)) return each->code;
        if (!strcmp(each->function, "*")) code = each->code;
    }
    return code;
}

#define ENTER                                    \
    WITH_MACHINE;                                \
    int failure = failure_of(machine, __func__); \
    if (failure) return failure

/* A function that only does `action`. */
#define ANSWER(name, parameters, action) \
    EXPORT int name parameters { ENTER; action; return SUCCESS; }
/* One that a MIG instance lacks. */
#define ANSWER_FOR_CARD(name, parameters, action) \
    ANSWER(name, parameters, if (gpu->is_instance) return NOT_SUPPORTED; action)
#define EACH_GPU(gpu) for (struct gpu *gpu = machine->gpus; gpu < machine->gpus + machine->gpu_count; gpu++)

EXPORT const char *nvmlErrorString(int code) { return "Fake Failure"; }

ANSWER(nvmlInit, (void), )
ANSWER(nvmlInit_v2, (void), )
ANSWER(nvmlInitWithFlags, (unsigned flags), )
ANSWER(nvmlShutdown, (void), )
ANSWER(nvmlSystemGetDriverVersion, (char *text, unsigned room), snprintf(text, room, "580.65.06"))
ANSWER(nvmlSystemGetCudaDriverVersion, (int *version), *version = CUDA_VERSION_NUMBER)
ANSWER(nvmlSystemGetCudaDriverVersion_v2, (int *version), *version = CUDA_VERSION_NUMBER)

/* ---- Finding devices ---- */

ANSWER(nvmlDeviceGetCount_v2, (unsigned *count), *count = 0; EACH_GPU(gpu) *count += !gpu->is_instance)

static int hand_out(struct gpu *gpu, struct gpu **handle) {
    *handle = gpu;
    return gpu->forbidden ? NO_PERMISSION : SUCCESS;
}

EXPORT int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **handle) {
    ENTER;
    EACH_GPU(gpu) if (gpu->card == index) return hand_out(gpu, handle);
    return INVALID_ARGUMENT;
}

EXPORT int nvmlDeviceGetHandleByUUID(const char *uuid, struct gpu **handle) {
    ENTER;
    struct gpu *gpu = find_gpu(uuid);
    return gpu ? hand_out(gpu, handle) : NOT_FOUND;
}

EXPORT int nvmlDeviceGetHandleByPciBusId_v2(const char *id, struct gpu **handle) {
    ENTER;
    unsigned bus;
    if (sscanf(id, "%*x:%x:", &bus) != 1) return INVALID_ARGUMENT;
    EACH_GPU(gpu) if (FIRST_BUS + gpu->card == bus) return hand_out(gpu, handle);
    return NOT_FOUND;
}

EXPORT int nvmlDeviceGetMigDeviceHandleByIndex(struct gpu *card, unsigned slot, struct gpu **handle) {
    ENTER;
    EACH_GPU(gpu) if (gpu->is_instance && gpu->card == card->card && !slot--) return hand_out(gpu, handle);
    return NOT_FOUND;
}

EXPORT int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(struct gpu *instance, struct gpu **handle) {
    ENTER;
    EACH_GPU(gpu) if (instance->is_instance && gpu->card == instance->card) return hand_out(gpu, handle);
    return INVALID_ARGUMENT;
}

/* ---- What a device is ---- */

ANSWER(nvmlDeviceGetIndex, (struct gpu *gpu, unsigned *index), *index = gpu->card)
ANSWER(nvmlDeviceGetUUID, (struct gpu *gpu, char *text, unsigned room), snprintf(text, room, "%s", gpu->uuid))
ANSWER(nvmlDeviceGetName, (struct gpu *gpu, char *text, unsigned room), snprintf(text, room, "%s", gpu->model))
ANSWER(nvmlDeviceGetCudaComputeCapability, (struct gpu *gpu, int *major, int *minor),
       *major = CAPABILITY_MAJOR; *minor = CAPABILITY_MINOR)
ANSWER(nvmlDeviceGetCpuAffinity, (struct gpu *gpu, unsigned words, unsigned long *mask), *mask = ~0UL)
ANSWER(nvmlDeviceGetComputeMode, (struct gpu *gpu, int *mode), *mode = gpu->exclusive_process ? EXCLUSIVE_PROCESS : 0)
ANSWER(nvmlDeviceGetMigMode, (struct gpu *gpu, unsigned *now, unsigned *pending), *now = *pending = gpu->mig_mode)
ANSWER(nvmlDeviceGetMaxMigDeviceCount, (struct gpu *gpu, unsigned *count), *count = MAX_INSTANCES)
ANSWER(nvmlDeviceIsMigDeviceHandle, (struct gpu *gpu, unsigned *answer), *answer = gpu->is_instance)

EXPORT int nvmlDeviceGetPciInfo_v3(struct gpu *gpu, struct pci *pci) {
    ENTER;
    *pci = (struct pci){.bus = FIRST_BUS + gpu->card};
    snprintf(pci->short_id, sizeof pci->short_id, "0000:%02hhX:00.0", pci->bus);
    snprintf(pci->id, sizeof pci->id, "0000%s", pci->short_id);
    return SUCCESS;
}

/* PyTorch and JAX insist that these exist. */
EXPORT int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
EXPORT int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
ANSWER(nvmlDeviceGetGpuFabricInfoV, (struct gpu *gpu, struct fabric *fabric), fabric->state = NO_FABRIC)

/* ---- Memory ---- */

static struct memory memory_of(const struct gpu *gpu) {
    forget_dead_holders();
    int64_t used = used_bytes(gpu);
    return (struct memory){gpu->total_bytes, used < gpu->total_bytes ? gpu->total_bytes - used : 0, used};
}

ANSWER(nvmlDeviceGetMemoryInfo, (struct gpu *gpu, struct memory *memory), *memory = memory_of(gpu))

EXPORT int nvmlDeviceGetMemoryInfo_v2(struct gpu *gpu, struct memory_v2 *answer) {
    ENTER;
    struct memory memory = memory_of(gpu);
    *answer = (struct memory_v2){answer->version, memory.total, 0, memory.free, memory.used};
    return SUCCESS;
}

static int list_processes(const struct machine *machine, const struct gpu *gpu, bool of_mps, unsigned *count,
                          char *entries, size_t entry_bytes) {
    const struct holder *found[MAX_PROCESSES];
    unsigned room = *count;
    forget_dead_holders();
    *count = of_mps == machine->mps ? processes_on(gpu, found) : 0;
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned at = 0; at < *count; at++) {
        struct process entry = {{found[at]->pid + machine->in_container * HOST_PID_OFFSET, found[at]->bytes}, ~0U, ~0U};
        memcpy(entries + at * entry_bytes, &entry, entry_bytes);
    }
    return SUCCESS;
}

#define PROCESSES(name, of_mps, entry)                               \
    ANSWER(name, (struct gpu *gpu, unsigned *count, char *entries), \
           return list_processes(machine, gpu, of_mps, count, entries, sizeof(struct entry)))

PROCESSES(nvmlDeviceGetComputeRunningProcesses, false, process_v1)
PROCESSES(nvmlDeviceGetComputeRunningProcesses_v2, false, process)
PROCESSES(nvmlDeviceGetComputeRunningProcesses_v3, false, process)
PROCESSES(nvmlDeviceGetMPSComputeRunningProcesses_v3, true, process)

/* ---- Counters ---- */

static double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

ANSWER_FOR_CARD(nvmlDeviceGetPowerUsage, (struct gpu *gpu, unsigned *power_mw), *power_mw = 1000 * machine->power_w)
ANSWER_FOR_CARD(nvmlDeviceGetTotalEnergyConsumption, (struct gpu *gpu, uint64_t *energy_mj),
                *energy_mj = machine->power_w * now_ms())
ANSWER_FOR_CARD(nvmlDeviceGetUtilizationRates, (struct gpu *gpu, unsigned rates[2]),
                rates[0] = getenv("FAKE_GPU_IDLE") ? 0 : UTILISATION_PERCENT; rates[1] = 0)

ANSWER(nvmlGpmQueryDeviceSupport, (struct gpu *gpu, struct gpm_support *support), support->is_supported = gpu->has_gpm)
ANSWER(nvmlGpmSampleAlloc, (void **sample), *sample = machine)
ANSWER(nvmlGpmSampleFree, (void *sample), )
ANSWER(nvmlGpmSampleGet, (struct gpu *gpu, void *sample), )

/* Each metric's percentage is its id, but FP64 is not supported. */
EXPORT int nvmlGpmMetricsGet(struct metrics *metrics) {
    ENTER;
    for (struct metric *each = metrics->each; each < metrics->each + metrics->count; each++) {
        each->value = each->id;
        each->status = each->id == FP64_METRIC ? NOT_SUPPORTED : SUCCESS;
    }
    return SUCCESS;
}
