"""The C that is derived from CUDA's own files: every function's name and version, and every error's name."""

import re
import subprocess
from collections import defaultdict

from tests.fake_gpu import elf


def driver_source(cuda):
    header = _preprocessed(cuda, "cudaTypedefs.h")
    # The header defines the per-thread names only as macros.
    per_thread = _preprocessed(cuda, "cuda.h", "-DCUDA_API_PER_THREAD_DEFAULT_STREAM", internal=False)
    symbols = set(re.findall(r"CUresult\s+(cu\w+)\s*\(", header + per_thread))
    rows = "".join(
        f'{{"{name}", {since}, {twin:d}, {symbol}}},\n' for name, since, twin, symbol in _table(header, symbols)
    )
    return (
        _unless_written(symbols | {"cuProfilerStart", "cuProfilerStop"})
        + _error_names(re.findall(r"\b(CUDA_SUCCESS|CUDA_ERROR_\w+)\s*=\s*(\d+)", header))
        + f'#include "driver/entry_points.h"\nconst struct entry_point entry_points[] = {{\n{rows}{{0}}}};\n'
    )


def runtime_source(cuda):
    symbols = elf.functions(cuda / "lib" / "libcudart.so.13", elf.EXPORTED, ["cuda", "__cuda"])
    header = (cuda / "include" / "driver_types.h").read_text()
    return _unless_written(symbols) + _error_names(
        re.findall(r"^\s*(cudaSuccess|cudaError\w+)\s*=\s*(\d+)", header, re.M)
    )


def _preprocessed(cuda, header, *options, internal=True):
    options += ("-D__CUDA_API_VERSION_INTERNAL",) * internal
    command = ["gcc", "-E", "-P", "-I", cuda / "include", *options, cuda / "include" / header]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=60).stdout


def _table(header, symbols):
    """A function's types are named by the CUDA version that brought them, and its symbols _v2, _v3 in that order."""
    versions, spellings = defaultdict(set), defaultdict(list)
    for name, since, twin in re.findall(r"PFN_(cu\w+?)_v(\d{4,})(_pt\w\w)?\b", header):
        versions[name, bool(twin)].add(int(since))
    for symbol in symbols:
        name, number, twin = re.fullmatch(r"(\w+?)(?:_v(\d))?(_pt\w\w)?", symbol).groups()
        spellings[name, bool(twin)].append((int(number or 1), symbol))
    for name, twin in sorted(versions, reverse=True):
        newest_first = sorted(versions[name, twin], reverse=True), sorted(spellings[name, twin], reverse=True)
        for since, (_, symbol) in zip(*newest_first, strict=False):
            yield name, since, twin, symbol


def _unless_written(symbols):
    return '#include "missing.h"\n' + "".join(f"UNLESS_WRITTEN({symbol})\n" for symbol in sorted(symbols))


def _error_names(errors):
    cases = "".join(f'case {code}: return "{name}";\n' for name, code in errors)
    return f"const char *error_name(int code) {{\nswitch (code) {{\n{cases}}}\nreturn 0;\n}}\n"
