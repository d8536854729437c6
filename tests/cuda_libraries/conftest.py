from tests.devices.conftest import (  # noqa: F401
    _fake_machine,
    _real_machine,
    _sampled_machine,
    cuda,
    fake,
    gpu,
    pytest_pyfunc_call,
    sampled,
)
