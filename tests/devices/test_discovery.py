import os
import sys
import time

import pytest

from gpuflow.devices import diagnose, open_backend, process_memory_bytes, visible_gpus
from gpuflow.errors import DeviceError
from tests.devices.lab import MB, about
from tests.fake_gpu import CONTEXT_BYTES, POWER_W, card, uuid_of


@pytest.mark.parametrize(
    ("listed", "numbers"),
    [
        (None, [0, 1, 2, 3]),
        ("2,3", [2, 3]),
        ("1, 0", [1, 0]),
        ("1,1", [1]),
        ("0,9,1", [0]),
        ("0,-1,1", [0]),
        (f"{uuid_of(3)},{uuid_of(1)[:8]}", [3, 1]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
    ],
)
def test_only_the_inherited_devices_are_visible(fake, listed, numbers):
    fake.machine.reset(*map(card, range(4)))
    if listed is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = listed
    assert visible_gpus() == list(map(uuid_of, numbers))
    assert fake.open().device.backend == ("cuda" if numbers else "host")


@pytest.mark.parametrize("listed", ["7", "GPU-", "GPU-0", "gpu0", "MIG-missing"])
def test_a_list_that_names_no_device_is_an_error(fake, listed):
    fake.machine.reset(card(0), card(1))
    os.environ["CUDA_VISIBLE_DEVICES"] = listed
    for call in (visible_gpus, fake.open):
        with pytest.raises(DeviceError, match=f"CUDA_VISIBLE_DEVICES={listed} names a GPU, but this machine has GPU-"):
            call()


def test_another_jobs_card_is_left_out(fake):
    fake.machine.reset(card(0, forbidden=True), card(1))
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    assert visible_gpus() == [uuid_of(1)]


def test_the_pci_address_decides_where_cuda_and_nvml_number_differently(fake):
    fake.machine.reset(card(0, 500 * MB), card(1, 900 * MB, speed=2))
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    device = fake.open().device
    assert (device.device_id, device.total_bytes) == (uuid_of(1), 900 * MB)


def test_calibration_names_the_card_that_cuda_times(fake):
    from gpuflow.tuning.microbenchmarks import describe_device

    fake.machine.reset(card(0), card(1, speed=2))
    assert describe_device("auto").device_id == uuid_of(1)


def test_a_driver_that_is_older_than_pynvml_does_not_stop_a_run(fake):
    fake.machine.set(failing={"DeviceGetMPSComputeRunningProcesses": "FUNCTION_NOT_FOUND"})
    fake.runtime.free(0)
    assert fake.open().device.extra["process_memory"]


def test_a_mig_slice_has_its_own_size_and_none_of_the_cards_counters(fake):
    fake.machine.reset(card(instances=[200 * MB, 300 * MB]))
    assert visible_gpus() == [uuid_of(0, "MIG"), uuid_of(1, "MIG")]
    os.environ["CUDA_VISIBLE_DEVICES"] = uuid_of(1, "MIG")
    backend = fake.open()
    device, reading = backend.device, backend.read()
    assert (device.device_id, device.total_bytes) == (uuid_of(1, "MIG"), 300 * MB)
    assert device.extra["mig_parent"] == uuid_of(0)
    assert reading.free_bytes + reading.held_bytes == 300 * MB - CONTEXT_BYTES
    assert (reading.utilisation, reading.power_w, reading.energy_j) == (None, None, None)
    assert not device.has_energy_counter and fake.warnings == []


def test_a_card_in_mig_mode_without_instances_is_an_error(fake):
    fake.machine.reset(card(mig_mode=True))
    with pytest.raises(DeviceError, match="no GPU or MIG instance that can compute"):
        visible_gpus()


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS"])
def test_an_allocated_gpu_without_a_driver_is_an_error_and_no_fallback(fake, variable):
    fake.machine.set(failing={"*": "DRIVER_NOT_LOADED"}, cuda_is_broken=True)
    assert fake.open().device.backend == "host"
    with pytest.raises(DeviceError, match="needs a GPU, and none is visible"):
        open_backend("cuda", worker_name="w", warn=print)
    os.environ[variable] = "0"
    with pytest.raises(DeviceError, match=f"{variable}=0 names a GPU, but no NVIDIA driver"):
        fake.open()
    assert open_backend("host", worker_name="w", warn=print).device.backend == "host"


def test_a_gpu_that_cuda_cannot_use_is_an_error(fake):
    fake.machine.set(cuda_is_broken=True)
    with pytest.raises(DeviceError, match=r"CUDA cannot use it \(cudaErrorNoDevice"):
        fake.open()


def test_a_gpu_without_a_safe_cupy_is_an_error_that_says_what_to_install(fake):
    sys.modules["cupy"].__version__ = "13.6.0"
    with pytest.raises(DeviceError, match=r"CuPy 13.6.0 is older than 14.1"):
        fake.open()
    sys.modules["cupy"] = None
    with pytest.raises(DeviceError, match=r"CuPy is not installed; install gpuflow\[cu12\]"):
        fake.open()


def test_where_nvml_cannot_start_cuda_alone_serves(fake):
    fake.machine.set(failing={"*": "LIB_RM_VERSION_MISMATCH"})
    backend = fake.open()
    assert (backend.device.device_id, backend.device.total_bytes) == (uuid_of(0), 1000 * MB)
    assert fake.measure(lambda: fake.empty(MB))[1].peak_bytes == about(MB)
    reading = backend.read()
    assert reading.free_bytes + reading.held_bytes == about(1000 * MB - CONTEXT_BYTES)
    assert (reading.power_w, reading.energy_j, reading.utilisation) == (None, None, None)
    assert len(fake.warnings) == 1 and "NVML cannot be used" in fake.warnings[0]


def test_counters_that_fail_warn_once_read_null_and_come_back(fake):
    backend = fake.open()
    fake.machine.set(failing={"*": "GPU_IS_LOST"})
    for _ in range(3):
        reading = backend.read()
        assert (reading.power_w, reading.energy_j, reading.utilisation) == (None, None, None)
    assert len(fake.warnings) == 1
    fake.machine.set(failing={})
    assert (backend.read().power_w, backend.read().utilisation) == (POWER_W, 0.4)


def test_a_counter_that_the_card_lacks_is_null_without_a_warning(fake):
    fake.machine.set(failing=dict.fromkeys(["DeviceGetTotalEnergyConsumption", "DeviceGetMemoryInfo"], "NOT_SUPPORTED"))
    backend = fake.open()
    assert (backend.device.has_energy_counter, backend.read().energy_j) == (False, None)
    assert (backend.device.total_bytes, backend.read().free_bytes) == (1000 * MB, 1000 * MB - CONTEXT_BYTES)
    assert fake.warnings == []


def test_gpm_counters_are_fractions_and_only_those_supported(fake):
    fake.machine.reset(card(has_gpm=True))
    backend = fake.open()
    assert backend.read().extra == {}
    time.sleep(0.21)
    extra = backend.read().extra
    assert (extra["sm_active"], extra["dram_bandwidth"], "fp64_active" in extra) == (0.02, 0.10, False)


@pytest.mark.parametrize("mps", [False, True])
def test_memory_by_process_and_mps(fake, mps):
    fake.machine.reset(card(0), card(1))
    fake.machine.set(mps=mps, foreign={uuid_of(0): {11: 5 * MB, 12: 7 * MB, 13: 100 * MB}, uuid_of(1): {11: 9 * MB}})
    assert fake.open().device.extra["mps"] is mps
    assert process_memory_bytes([uuid_of(0), uuid_of(1)], {11, 12}) == 12 * MB
    assert process_memory_bytes([uuid_of(1), "no such GPU"], {11, 12}) == 9 * MB
    assert process_memory_bytes([uuid_of(0)], {99}) is None
    fake.machine.set(in_container=True)
    assert process_memory_bytes([uuid_of(0)], {11, 12}) is None


def test_the_diagnosis_names_devices_budgets_methods_and_what_is_missing(fake):
    fake.machine.set(in_container=True, foreign={uuid_of(0): {11: 300 * MB}})
    found = {what: (ok, detail) for what, ok, detail in diagnose()}
    assert "700 MB of 1 GB free, other processes on it: 1, budget 163 MB" in found["Fake GPU"][1]
    assert found["CuPy meter"][0] and found["Energy"][0] and found["NumPy meter"][0]
    assert found["Driver meter"][0] and "context of 20 MB" in found["Driver meter"][1]
    assert found["Memory of programs"][0] is None and "container" in found["Memory of programs"][1]


def test_the_diagnosis_without_a_usable_gpu(fake):
    fake.machine.set(failing={"*": "DRIVER_NOT_LOADED"})
    assert [ok for _, ok, _ in diagnose()] == [None, True]
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    assert [ok for _, ok, _ in diagnose()] == [False, True]


def test_a_card_describes_itself(cuda):
    backend = cuda.open()
    device, reading = backend.device, backend.read()
    assert device.device_id in visible_gpus()
    assert device.model and device.driver and float(device.compute_capability) >= 7
    assert 0 < reading.free_bytes + reading.held_bytes < device.total_bytes
    assert cuda.warnings == []
