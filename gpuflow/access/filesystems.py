"""fsspec: every file system's own ways to open, read, write and copy a file."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuflow.access.locations import location_of
from gpuflow.access.log import AccessLog, Use, use_of_mode
from gpuflow.access.patching import Hooks, Observer, Patches

#: These show the inside of another file, or a view of another file system. That one is noted when they use it.
_VIEWS = frozenset({"abstract", "data", "dir", "generic", "libarchive", "reference", "tar", "zip"})
_CACHES = frozenset({"blockcache", "cached", "filecache", "simplecache"})


def location_in(filesystem: Any, path: Any) -> str | None:
    """The path or URL by which any program would find a file of an fsspec file system."""
    filesystem = vars(filesystem).get("sync_fs", filesystem)
    protocol = _protocol_of(filesystem)
    if protocol in _CACHES:
        return location_in(filesystem.fs, filesystem._strip_protocol(path))
    if protocol == "dir":
        return location_in(filesystem.fs, filesystem._join(path))
    if protocol in _VIEWS:
        return None
    path = filesystem._strip_protocol(path)
    if protocol in ("file", "local") or "://" in path:
        return location_of(path)
    host = vars(filesystem).get("host")
    return location_of(f"{protocol}://{f'{host}/' if isinstance(host, str) else ''}{path.lstrip('/')}")


def _protocol_of(filesystem: Any) -> str:
    # A caching file system passes the question on to the one behind it, so the class is asked first.
    protocol = type(filesystem).protocol
    if not isinstance(protocol, str | tuple | list) or protocol == "abstract":
        protocol = filesystem.protocol
    return protocol if isinstance(protocol, str) else str(protocol[0])


def _note(log: AccessLog, filesystem: Any, path: Any, use: Use) -> None:
    if _protocol_of(filesystem) in _CACHES:
        log.caches.update(map(location_of, filesystem.storage))
    if location := location_in(filesystem, path):
        log.note(location, use)


def _opened(log: AccessLog, _: Any, filesystem: Any, path: Any, mode: str = "rb", *_a: Any, **_k: Any) -> None:
    _note(log, filesystem, path, use_of_mode(mode))


def _read(log: AccessLog, _: Any, filesystem: Any, *args: Any, **kwargs: Any) -> None:
    _note(log, filesystem, args[0] if args else kwargs.get("path") or kwargs["rpath"], Use.READ)


def _piped(log: AccessLog, _: Any, filesystem: Any, path: Any, *_a: Any, **_k: Any) -> None:
    _note(log, filesystem, path, Use.REPLACE)


def _put(log: AccessLog, _: Any, filesystem: Any, lpath: Any, rpath: Any, *_a: Any, **_k: Any) -> None:
    _note(log, filesystem, rpath, Use.REPLACE)


def _copied(log: AccessLog, _: Any, filesystem: Any, path1: Any, path2: Any, *_a: Any, **_k: Any) -> None:
    _note(log, filesystem, path1, Use.READ)
    _note(log, filesystem, path2, Use.REPLACE)


def _removed(log: AccessLog, _: Any, filesystem: Any, path: Any, *_a: Any, **_k: Any) -> None:
    """Nothing else would show that a remote file was only temporary."""
    for each in path if isinstance(path, list) else [path]:
        location = location_in(filesystem, each)
        if location and (access := log.accesses.get(location)) and access.write is Use.REPLACE:
            access.write = None


#: By method. An asynchronous file system has each with an underscore before it.
_OBSERVERS: dict[str, Observer] = {
    "open": _opened,
    "open_async": _opened,
    "cat_file": _read,
    "get_file": _read,
    "pipe_file": _piped,
    "put_file": _put,
    "cp_file": _copied,
    "rm_file": _removed,
    "rm": _removed,
}


def _hook_class(patches: Patches, cls: Any) -> None:
    for name, observer in _OBSERVERS.items():
        patches.observe(cls, name, after=observer)
        patches.observe(cls, f"_{name}", after=observer)
    for subclass in cls.__subclasses__():
        _hook_class(patches, subclass)


def _hook_classes(module: ModuleType, patches: Patches) -> None:
    def wrapper_of(initialize: Any) -> Callable[..., None]:
        def initialize_and_hook(cls: type, *args: Any, **kwargs: Any) -> None:
            initialize(cls, *args, **kwargs)
            _hook_class(patches, cls)

        return initialize_and_hook

    patches.wrap(type(module.AbstractFileSystem), "__init__", wrapper_of)
    _hook_class(patches, module.AbstractFileSystem)


def _ran(log: AccessLog, result: Any, _loop: Any, method: Any, *args: Any, **kwargs: Any) -> None:
    """An asynchronous file system that is older than the watch has bound its blocking methods to the originals."""
    if observer := _OBSERVERS.get(method.__name__.removeprefix("_")):
        observer(log, result, method.__self__, *args, **kwargs)


def _hook_blocking_calls(module: ModuleType, patches: Patches) -> None:
    patches.observe(module, "sync", after=_ran)


HOOKS: Hooks = {"fsspec.spec": _hook_classes, "fsspec.asyn": _hook_blocking_calls}
