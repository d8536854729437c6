"""Libraries of arrays, which open files in C, under another name, or once for many tasks."""

import os
import sys
from functools import partial
from types import ModuleType
from typing import Any

from gpuflow.access.filesystems import location_in
from gpuflow.access.locations import is_url, location_of
from gpuflow.access.log import AccessLog, Use, use_of_mode
from gpuflow.access.patching import Hooks, Patches


def _hook_numpy(module: ModuleType, patches: Patches) -> None:
    """Its functions for text use the `open` that it found when it was imported."""
    patches.observe(module.DataSource, "open", before=_opened_text)


def _opened_text(log: AccessLog, _source: Any, path: Any, mode: str = "r", *_a: Any, **_k: Any) -> None:
    log.note(path, use_of_mode(mode), folders=False)


def _hook_zarr(module: ModuleType, patches: Patches) -> None:
    patches.observe(module.StorePath, "get", before=partial(_used_store, Use.READ))
    for name in ("set", "set_if_not_exists", "delete"):  # a chunk of fill values is written by deleting it
        patches.observe(module.StorePath, name, before=partial(_used_store, Use.REPLACE))


def _used_store(use: Use, log: AccessLog, part: Any, *_a: Any, **_k: Any) -> None:
    store = part.store
    while hasattr(store, "_store"):
        store = store._store
    if type(store).__name__ == "ZipStore":
        log.note(store.path, use if use is Use.READ else Use.UPDATE)
    elif root := _root_of(store):
        log.datasets.add(root)
        if use is not Use.READ or is_url(root):  # Python tells of the local chunks that are read
            log.note(f"{root}/{part.path}", use)


def _root_of(store: Any) -> str | None:
    if hasattr(store, "root"):
        return location_of(store.root)
    if hasattr(store, "fs"):
        return location_in(store.fs, store.path)
    return str(store) if type(store).__name__ == "ObjectStore" else None


def _hook_hdf5_files(module: ModuleType, patches: Patches) -> None:
    patches.observe(module.File, "__init__", before=_opened_hdf5)


def _opened_hdf5(log: AccessLog, _file: Any, name: Any, mode: str = "r", *_a: Any, **_k: Any) -> None:
    if isinstance(name, str | bytes | os.PathLike):
        log.note(name, use_of_mode(mode))
        log.seen.add(location_of(name))


def _hook_hdf5_datasets(module: ModuleType, patches: Patches) -> None:
    for name in ("__getitem__", "read_direct"):
        patches.observe(module.Dataset, name, before=partial(_used_hdf5, False))
    for name in ("__setitem__", "write_direct"):
        patches.observe(module.Dataset, name, before=partial(_used_hdf5, True))


def _used_hdf5(writes: bool, log: AccessLog, dataset: Any, *_a: Any, **_k: Any) -> None:
    if (key := (dataset._id.id, writes)) not in log.seen:
        log.seen.add(key)
        # For a Python file object the name is its `repr`, and whoever opened that has been noted.
        if not os.path.isfile(name := sys.modules["h5py.h5f"].get_name(dataset._id)):
            return
        if writes:
            log.note_change(name, is_left_open=location_of(name) not in log.seen)
        else:
            log.note(name, Use.READ)


def _hook_netcdf(module: ModuleType, patches: Patches) -> None:
    """`Dataset` is a C type that cannot be changed, but it passes each file's name through this function."""
    patches.observe(module, "_tostr", after=_opened_netcdf)


def _opened_netcdf(log: AccessLog, name: str, _given: Any) -> None:
    log.note(name, Use.READ if "://" in name else Use.UNKNOWN, folders=False)


def _hook_xarray(module: ModuleType, patches: Patches) -> None:
    for name in ("acquire", "acquire_context"):
        patches.observe(module.CachingFileManager, name, before=_acquired)


def _acquired(log: AccessLog, manager: Any, *_a: Any, **_k: Any) -> None:
    """Whatever its engine, xarray asks for a file each time that it uses one."""
    path, mode = manager._args[0], manager._mode
    if isinstance(path, str | os.PathLike):
        log.note(path, use_of_mode(mode) if isinstance(mode, str) else Use.READ)


def _hook_xarray_variables(name: str, module: ModuleType, patches: Patches) -> None:
    patches.observe(getattr(module, name), "__setitem__", before=_stored_by_xarray)


def _stored_by_xarray(log: AccessLog, variable: Any, *_a: Any) -> None:
    store = variable.datastore
    if isinstance(path := store._manager._args[0], str | os.PathLike):
        log.note_change(path, is_left_open=not getattr(store, "autoclose", False))


def _hook_torch(module: ModuleType, patches: Patches) -> None:
    patches.observe(module._open_zipfile_writer_file, "__init__", before=_saved_by_torch)


def _saved_by_torch(log: AccessLog, _writer: Any, name: Any) -> None:
    log.note(name, Use.REPLACE)


HOOKS: Hooks = {
    "numpy.lib._datasource": _hook_numpy,
    "zarr.storage._common": _hook_zarr,
    "h5py._hl.files": _hook_hdf5_files,
    "h5py._hl.dataset": _hook_hdf5_datasets,
    "netCDF4._netCDF4": _hook_netcdf,
    "xarray.backends.file_manager": _hook_xarray,
    "xarray.backends.netCDF4_": partial(_hook_xarray_variables, "BaseNetCDF4Array"),
    "xarray.backends.scipy_": partial(_hook_xarray_variables, "ScipyArrayWrapper"),
    "torch.serialization": _hook_torch,
}
