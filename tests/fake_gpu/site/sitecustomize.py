"""Python imports this at its start. It fits each GPU library to the fake GPU, but only once that is imported."""

import sys
from importlib.machinery import PathFinder


def _load_runtime(name, path):
    """Before the library can find the real runtime beside itself."""
    from tests.fake_gpu.process import runtime_library

    runtime_library()


def _redirect_runtime(name, path):
    from tests.fake_gpu.redirection import redirect_runtime

    redirect_runtime(PathFinder.find_spec(name, path).origin)


def _show_jax_a_gpu(name, path):
    """It looks for /dev/nvidia*."""
    from jax._src import hardware_utils

    hardware_utils.has_visible_nvidia_gpu = lambda: True


_BEFORE_IMPORT = {
    "torch": _load_runtime,
    "jaxlib": _load_runtime,
    "cuda.pathfinder": _load_runtime,
    "cupy_backends.cuda.api.runtime": _redirect_runtime,
    "jax._src.xla_bridge": _show_jax_a_gpu,
}


class _Watcher:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if prepare := _BEFORE_IMPORT.pop(name, None):
            prepare(name, path)


sys.meta_path.insert(0, _Watcher)
