"""Compiles the fake libraries, and programs that use them, once for each state of their sources."""

import fcntl
import functools
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

_HERE = Path(__file__).parent
_C = _HERE / "c"
_BUILDS = ROOT / "build" / "fake-gpu"


@functools.cache
def libraries():
    """The folder that has the driver, the runtime and NVML."""
    sources = [*sorted(_C.rglob("*.[ch]")), *(_HERE / name for name in ("build.py", "generated.py", "elf.py"))]
    return _built([path.read_bytes() for path in (*sources, _cuda() / "include" / "cuda.h")], _build_libraries)


def build_program(source):
    """The path of a program that is linked to the shared runtime.

    nvcc compiles it where there is one. Elsewhere it must be C, so keep its kernels inside `#ifdef __CUDACC__`.
    """
    nvcc, runtime = shutil.which("nvcc"), libraries() / "libcudart.so.13"

    def build(folder):
        path = folder / ("program.cu" if nvcc else "program.c")
        path.write_text(source)
        if nvcc:
            (folder / "libcudart.so").symlink_to(runtime)  # a toolkit from wheels lacks this name
            _run(nvcc, "-cudart", "shared", "-L", folder, path, "-o", folder / "program")
        else:
            _run("gcc", *_includes(), "-include", "cuda_runtime_api.h", path, runtime, "-o", folder / "program")

    return _built([source.encode(), f"{nvcc} {runtime}".encode()], build) / "program"


def _built(inputs, build):
    folder = _BUILDS / hashlib.sha256(b"\0".join(inputs)).hexdigest()[:16]
    if not (folder / "done").exists():
        _BUILDS.mkdir(parents=True, exist_ok=True)
        with open(folder.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "done").exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                build(folder)
                (folder / "done").touch()
    return folder


def _build_libraries(folder):
    from tests.fake_gpu import generated

    compile_c = ["gcc", "-O1", "-g", "-Wall", "-fPIC", "-fvisibility=hidden", "-D_GNU_SOURCE", "-I", _C, *_includes()]

    def link(name, *inputs):
        # Bound to themselves, so that a library of the same name can stand before the driver and forward to it.
        options = ["-shared", "-pthread", "-Wl,-Bsymbolic", "-Wl,-z,defs", f"-Wl,-soname,{name}"]
        _run(*compile_c, *options, *inputs, "-ldl", "-o", folder / name)

    def inputs(part, generated_source):
        (folder / f"{part}.c").write_text(generated_source)
        ordered, twins = sorted(_C.glob(f"{part}/ordered/*.c")), folder / f"{part}-per-thread.o"
        _run(*compile_c, "-DCUDA_API_PER_THREAD_DEFAULT_STREAM", "-r", *ordered, "-o", twins)
        _run(*compile_c, "-O0", "-g0", "-c", folder / f"{part}.c", "-o", folder / f"{part}.o")
        return *sorted(_C.glob(f"{part}/*.c")), *ordered, twins, folder / f"{part}.o"

    (folder / "runtime.map").write_text("libcudart.so.13 { global: *; };\n")
    versioned = f"-Wl,--version-script={folder / 'runtime.map'}"
    link("libcuda.so.1", _C / "machine.c", *inputs("driver", generated.driver_source(_cuda())))
    link("libcudart.so.13", versioned, *inputs("runtime", generated.runtime_source(_cuda())))
    link("libnvidia-ml.so.1", _C / "machine.c", _C / "nvml.c")
    (folder / "libcuda.so").symlink_to("libcuda.so.1")


def _cuda():
    """The folder of the nvidia-cuda-runtime wheel."""
    for entry in sys.path:
        if (Path(entry) / "nvidia/cu13/include/cuda.h").exists():
            return Path(entry, "nvidia/cu13")
    import pytest

    pytest.skip("the fake GPU needs the headers of nvidia-cuda-runtime 13")


def _includes():
    return ["-I", _C / "include", "-isystem", _cuda() / "include"]


def _run(*command):
    subprocess.run(command, check=True, timeout=170)
