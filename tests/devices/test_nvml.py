import pynvml
import pytest

from gpuflow.devices import nvml


@pytest.mark.parametrize("failure", ["NOT_SUPPORTED", "NO_PERMISSION"])
@pytest.mark.parametrize("had_worked", [True, False])
def test_a_refusal_turns_no_counter_off_and_warns_only_of_one_that_had_worked(fake, failure, had_worked):
    warnings = []
    sensors = nvml.Sensors(nvml.cards()[0], warnings.append)
    if had_worked:
        assert sensors.energy_j() > 0
    fake.machine.set(failing={"DeviceGetTotalEnergyConsumption": failure})
    assert [sensors.energy_j(), sensors.energy_j()] == [None, None]
    fake.machine.set(failing={})
    assert sensors.energy_j() > 0
    assert len(warnings) == had_worked


def test_a_card_is_exclusive_only_where_nvml_says_so(fake):
    def unknown(handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    found = []
    for answer in (
        lambda _: pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        lambda _: pynvml.NVML_COMPUTEMODE_DEFAULT,
        unknown,
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pynvml, "nvmlDeviceGetComputeMode", answer)
            found.append(nvml.cards()[0].is_exclusive_process)
    assert found == [True, False, False]
