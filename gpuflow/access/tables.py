"""Arrow, which opens Parquet and IPC files in C++, and the places where Dask hands it a file."""

import os
from functools import partial
from types import ModuleType
from typing import Any

import pyarrow as pa

from gpuflow.access.filesystems import location_in
from gpuflow.access.locations import location_of
from gpuflow.access.log import AccessLog, Use
from gpuflow.access.patching import Hooks, Patches


def _location(source: Any, filesystem: Any) -> str | None:
    """None for a buffer, and for a Python file object, which was noted when it was opened."""
    if isinstance(source, pa.NativeFile) and not isinstance(source, pa.PythonFile):
        return os.readlink(f"/proc/self/fd/{source.fileno()}")
    if not isinstance(source, str | os.PathLike):
        return None
    if hasattr(filesystem, "_strip_protocol"):
        return location_in(filesystem, source)
    sort, path = getattr(filesystem, "type_name", "local"), os.fsdecode(source)
    if sort == "subtree":
        return _location(filesystem.base_path + path, filesystem.base_fs)
    if sort.startswith("py::"):
        return location_in(filesystem.handler.fs, path)
    if sort == "local" or "://" in path:
        return location_of(os.path.expanduser(path))
    return location_of(f"{'gs' if sort == 'gcs' else sort}://{path.lstrip('/')}")


def _note(log: AccessLog, source: Any, filesystem: Any, use: Use) -> None:
    if location := _location(source, filesystem):
        log.note(location, use)


def _name_dataset(log: AccessLog, folder: Any, filesystem: Any) -> None:
    if location := _location(folder, filesystem):
        log.datasets.add(location)


def _opened(use: Use, parameter: str, log: AccessLog, _self: Any, *args: Any, **kwargs: Any) -> None:
    # Of these constructors, only `ParquetWriter` takes a file system by position.
    filesystem = args[2] if len(args) > 2 else kwargs.get("filesystem")
    _note(log, args[0] if args else kwargs[parameter], filesystem, use)


def _hook_parquet(module: ModuleType, patches: Patches) -> None:
    patches.observe(module.ParquetFile, "__init__", before=partial(_opened, Use.READ, "source"))
    patches.observe(module.ParquetWriter, "__init__", before=partial(_opened, Use.REPLACE, "where"))
    patches.observe(module.ParquetDataset, "__init__", before=_opened_dataset)
    # `read_metadata` and `read_schema` go on with a handle that has no name.
    patches.observe(module, "_resolve_filesystem_and_path", after=_resolved)


def _opened_dataset(
    log: AccessLog, _self: Any, path_or_paths: Any, filesystem: Any = None, *_a: Any, **_k: Any
) -> None:
    """A folder or a list goes on to `pyarrow.dataset`."""
    if location := _location(path_or_paths, filesystem):
        log.note(location, Use.READ, folders=False)


def _resolved(log: AccessLog, found: tuple[Any, Any], *_a: Any, **_k: Any) -> None:
    filesystem, path = found
    if location := _location(path, filesystem):
        log.note(location, Use.UNKNOWN, folders=False)


def _hook_ipc(module: ModuleType, patches: Patches) -> None:
    for reader in (module.RecordBatchFileReader, module.RecordBatchStreamReader):
        patches.observe(reader, "__init__", before=partial(_opened, Use.READ, "source"))
    for writer in (module.RecordBatchFileWriter, module.RecordBatchStreamWriter):
        patches.observe(writer, "__init__", before=partial(_opened, Use.REPLACE, "sink"))


def _hook_datasets(module: ModuleType, patches: Patches) -> None:
    patches.observe(module, "_filesystem_dataset", after=_found_dataset)
    patches.observe(module, "_filesystemdataset_write", before=_wrote_dataset)


def _found_dataset(log: AccessLog, dataset: Any, source: Any, *_a: Any, **_k: Any) -> None:
    """A dataset is a C++ object, so which of its files are then scanned cannot be seen."""
    if not isinstance(source[0] if isinstance(source, list | tuple) else source, str | os.PathLike):
        return  # asked for the file system of a dataset that has none, Arrow crashes
    filesystem = dataset.filesystem
    for path in dataset.files:
        _note(log, path, filesystem, Use.READ)
    _name_dataset(log, source, filesystem)


def _wrote_dataset(log: AccessLog, _scanner: Any, folder: str, _names: str, filesystem: Any, *_a: Any) -> None:
    _name_dataset(log, folder, filesystem)
    _note(log, folder, filesystem, Use.UPDATE)


def _hook_dask_engine(module: ModuleType, patches: Patches) -> None:
    patches.observe(module.ArrowDatasetEngine, "_read_table", before=_read_partition)
    patches.observe(module.ArrowDatasetEngine, "write_partition", before=_wrote_partition)


def _read_partition(log: AccessLog, _engine: Any, source: Any, filesystem: Any, *_a: Any, **_k: Any) -> None:
    _note(log, getattr(source, "path", source), filesystem, Use.READ)


def _wrote_partition(log: AccessLog, _engine: Any, _df: Any, folder: str, filesystem: Any, *_a: Any, **_k: Any) -> None:
    _name_dataset(log, folder, filesystem)


def _hook_dask_fragments(module: ModuleType, patches: Patches) -> None:
    patches.observe(module.ReadParquetPyarrowFS, "_fragment_to_table", before=_read_fragment)


def _read_fragment(log: AccessLog, fragment_wrapper: Any, *_a: Any, **_k: Any) -> None:
    fragment = getattr(fragment_wrapper, "fragment", fragment_wrapper)
    _note(log, fragment.path, fragment.filesystem, Use.READ)


HOOKS: Hooks = {
    "pyarrow.parquet.core": _hook_parquet,
    "pyarrow.ipc": _hook_ipc,
    "pyarrow.dataset": _hook_datasets,
    "dask.dataframe.io.parquet.arrow": _hook_dask_engine,
    "dask.dataframe.dask_expr.io.parquet": _hook_dask_fragments,
}
