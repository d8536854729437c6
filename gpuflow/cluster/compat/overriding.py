"""Replacing an attribute of Dask's until gpuflow detaches."""

from contextlib import ExitStack


def override(undo: ExitStack, target: object, name: str, replacement: object) -> None:
    if name in vars(target):
        undo.callback(setattr, target, name, vars(target)[name])
    else:
        undo.callback(delattr, target, name)
    setattr(target, name, replacement)
