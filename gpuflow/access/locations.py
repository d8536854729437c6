"""What a location's name tells: whether it is data at all, and which dataset it is a part of.

A location is an absolute path or a URL.
"""

import os
import re
import sysconfig
from collections.abc import Collection, Iterable
from functools import cache, lru_cache
from typing import Any

_SYSTEM_FOLDERS = ("/dev/fd", "/proc", "/sys", "/etc", "/usr/lib", "/usr/include", "/usr/share", "/usr/local/cuda")
_IN_HOME = (".aws", ".config", ".cupy", ".netrc", ".nv", ".ssh", ".triton")
_CACHE_VARIABLES = (
    *("CUDA_CACHE_PATH", "CUPY_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR", "MPLCONFIGDIR", "NUMBA_CACHE_DIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"),
)
_INCIDENTAL_FOLDER = re.compile(
    r"/(?:__pycache__|\.cache|(?:site|dist)-packages|dask-scratch-space[^/]*|torchinductor_[^/]*|[^/]*\.partd)/"
)
_INCIDENTAL_ENDINGS = (".py", ".pyc", ".lock", ".partial", "/dev/stdin", "/dev/stdout", "/dev/stderr")

_DATASET_FOLDER = re.compile(r".*?[^/]\.(?:zarr|parquet|parq|pq)(?=/)")
#: As Dask, Spark, Arrow and DuckDB name the files of a table.
_PARQUET_PART = re.compile(r"(?:part[._-]\d.*|[0-9a-f]{32}-\d+|data_\d+)\.parquet|_(?:common_)?metadata")
_PARTITION_FOLDERS = re.compile(r"(?:/[^/=]+=[^/]*)+$")
_METADATA = ("/zarr.json", "/.zarray", "/.zattrs", "/.zgroup", "/.zmetadata", "/_metadata", "/_common_metadata")


def is_url(location: str) -> bool:
    return not location.startswith("/")


def location_of(path: Any) -> str:
    """From a path or a URL in any spelling."""
    text = os.fsdecode(path).removeprefix("file://")
    if "://" in text:
        return text.rstrip("/")
    try:
        return os.path.abspath(text)
    except OSError:  # the working folder has been deleted, so the path names nothing
        return "/proc/self/cwd/" + text


def folders_above(locations: Iterable[str]) -> set[str]:
    folders: set[str] = set()
    for location in locations:
        while (location := location.rpartition("/")[0]) and location not in folders:
            folders.add(location)
    return folders


def is_incidental(location: str) -> bool:
    """Code, settings, caches and scratch space, which a task touches without their being its data."""
    return not is_url(location) and (
        location.endswith(_INCIDENTAL_ENDINGS) or _is_incidental_folder(location.rpartition("/")[0] + "/")
    )


@lru_cache(maxsize=1024)
def _is_incidental_folder(folder: str) -> bool:
    return folder.startswith(_incidental_folders()) or _INCIDENTAL_FOLDER.search(folder) is not None


@cache
def _incidental_folders() -> tuple[str, ...]:
    in_home = [os.path.expanduser(f"~/{name}") for name in _IN_HOME]
    caches = filter(None, map(os.environ.get, _CACHE_VARIABLES))
    folders = (*_SYSTEM_FOLDERS, sysconfig.get_path("stdlib"), *in_home, *caches)
    return tuple(os.path.abspath(folder) + "/" for folder in folders)


def is_metadata(location: str) -> bool:
    """A dataset's description of itself, which the script often writes instead of a task."""
    return location.endswith(_METADATA)


def dataset_of(location: str, roots: Collection[str]) -> str | None:
    """The Zarr store or Parquet folder that holds it. `roots` are those that their libraries have named."""
    folder, _, name = location.rpartition("/")
    root = next((root for root in roots if location.startswith(root + "/")), None)
    return _dataset_by_name(folder, name.endswith(".parquet"), _PARQUET_PART.fullmatch(name) is not None) or root


@lru_cache(maxsize=1024)
def _dataset_by_name(folder: str, is_parquet: bool, is_named_as_part: bool) -> str | None:
    if found := _DATASET_FOLDER.match(folder + "/"):
        return found.group()
    table = _PARTITION_FOLDERS.sub("", folder)
    return table if is_named_as_part or (is_parquet and table != folder) else None
