"""What pyproject.toml cannot say: the compiled parts, and how an editable install shows its plugins."""

from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

METER = "gpuflow.devices.driver._meter"
#: The name under which the driver meter loads the real driver. `installation.py` makes the link.
DRIVER_LINK = "libgpuflow-driver.so"


class BuildWithDriverMeter(build_ext):
    """The meter must depend on a library that exists only at run time, so it is linked against an empty one."""

    def build_extension(self, extension):
        if extension.name == METER:
            empty = Path(self.build_temp, DRIVER_LINK)
            options = ["-xc", "/dev/null", f"-Wl,-soname,{empty.name}"]
            self.compiler.link_shared_object([], str(empty), extra_postargs=options)
            extension.extra_link_args += ["-Wl,--no-as-needed", str(empty)]
        super().build_extension(extension)


class BuildWithVisiblePlugins(build_py):
    """Snakemake scans `sys.path` for plugins, and so misses what the import hook of an editable install provides."""

    def run(self):
        super().run()
        if self.editable_mode:
            site_packages = Path(self.get_finalized_command("install").install_lib)
            (site_packages / "gpuflow-plugins.pth").write_text(f"{Path('plugins').resolve()}\n")


setup(
    cmdclass={"build_ext": BuildWithDriverMeter, "build_py": BuildWithVisiblePlugins},
    ext_modules=[
        Extension(
            "gpuflow.devices._numpy_account",
            [f"gpuflow/devices/{name}.c" for name in ("_numpy_account", "overflow", "ram/pages", "ram/sampler")],
            depends=["gpuflow/devices/overflow.h", "gpuflow/devices/ram/ram.h"],
            include_dirs=[numpy.get_include()],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            # Without a compiler gpuflow still installs; NumPy's allocations are then neither counted nor limited.
            optional=True,
        ),
        # A plain library and no Python module: programs load it too. Without it, NVML's samples stand in.
        Extension(
            METER,
            [f"gpuflow/devices/driver/{name}.c" for name in ("accounts", "blocks", "entry_points", "overflow")],
            depends=[f"gpuflow/devices/driver/{name}.h" for name in ("driver", "meter")],
            define_macros=[("DRIVER_LINK", f'"{DRIVER_LINK}"')],
            libraries=["dl", "pthread"],
            extra_compile_args=["-std=gnu11", "-fvisibility=hidden"],
            # Its own look-up must return its own functions, whichever library the process found first.
            extra_link_args=["-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic", "-Wl,-z,nodelete"],
            py_limited_api=True,
            optional=True,
        ),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
