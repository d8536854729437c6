/* The process's share of each card's memory, which all the machine's processes draw on. */
#include "driver.h"

static bool take(struct device *device, size_t bytes, bool counts_refusal) {
    struct gpu *gpu = find_gpu(device->gpu.uuid);
    if (!gpu) return false;
    if (!device->holder) device->holder = add_holder(gpu->uuid);
    bool fits = bytes <= (size_t)gpu->total_bytes;
    int64_t wanted_bytes = fits ? used_bytes(gpu) + (int64_t)bytes : 0;
    /* Looking for the dead costs a system call each, and they matter only to a refusal or a new mark. */
    if (wanted_bytes > gpu->high_water_bytes || wanted_bytes > gpu->total_bytes) {
        forget_dead_holders();
        wanted_bytes = used_bytes(gpu) + bytes;
    }
    if (!fits || wanted_bytes > gpu->total_bytes) {
        gpu->refusals += counts_refusal;
        return false;
    }
    device->holder->bytes += bytes;
    if (wanted_bytes > gpu->high_water_bytes) gpu->high_water_bytes = wanted_bytes;
    return true;
}

bool try_charge(struct device *device, size_t bytes) {
    WITH_MACHINE;
    return take(device, bytes, false);
}

CUresult charge(struct device *device, size_t bytes) {
    WITH_MACHINE;
    return take(device, bytes, true) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

void refund(struct device *device, size_t bytes) {
    WITH_MACHINE;
    device->holder->bytes -= bytes;
}

CUresult charge_pinned(struct device *device, size_t bytes) {
    WITH_MACHINE;
    if (!device->holder) device->holder = add_holder(device->gpu.uuid);
    forget_dead_holders();
    int64_t left_bytes = machine->pinnable_bytes;
    for (int at = 0; at < machine->holder_count; at++) left_bytes -= machine->holders[at].pinned_bytes;
    if (left_bytes < 0 || bytes > (size_t)left_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
    device->holder->pinned_bytes += bytes;
    return CUDA_SUCCESS;
}

void refund_pinned(struct device *device, size_t bytes) {
    WITH_MACHINE;
    device->holder->pinned_bytes -= bytes;
}

static bool has_other_process(const struct device *device, const struct gpu *gpu) {
    const struct holder *processes[MAX_PROCESSES];
    forget_dead_holders();
    for (unsigned left = processes_on(gpu, processes); left--;)
        if (processes[left] != device->holder) return true;
    return false;
}

CUresult charge_context(struct device *device) {
    WITH_MACHINE;
    const struct gpu *gpu = find_gpu(device->gpu.uuid);
    if (!gpu || (gpu->exclusive_process && !machine->mps && has_other_process(device, gpu)))
        return CUDA_ERROR_DEVICE_UNAVAILABLE;
    if (!take(device, machine->context_bytes, true)) return CUDA_ERROR_OUT_OF_MEMORY;
    device->holder->contexts++;
    return CUDA_SUCCESS;
}

void refund_context(struct device *device) {
    WITH_MACHINE;
    device->holder->bytes -= machine->context_bytes;
    device->holder->contexts--;
}

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    ENTER_CONTEXT;
    WITH_MACHINE;
    const struct gpu *gpu = find_gpu(context->device->gpu.uuid);
    if (!gpu) return CUDA_ERROR_DEVICE_UNAVAILABLE;
    forget_dead_holders();
    int64_t left_bytes = gpu->total_bytes - used_bytes(gpu);
    if (free_bytes) *free_bytes = left_bytes > 0 ? left_bytes : 0;
    if (total_bytes) *total_bytes = gpu->total_bytes;
    return CUDA_SUCCESS;
}
