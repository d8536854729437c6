"""`gpuflow.command`: an external program as a task."""

import numbers
import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from dask.delayed import Delayed, delayed

from gpuflow.errors import InputError
from gpuflow.programs.environment import users_environment
from gpuflow.programs.kinds import features_from, name_arguments, read_command_line
from gpuflow.programs.task import Program
from gpuflow.tasks import Description, secrets_in

Path: TypeAlias = str | os.PathLike[str]


def command(
    argv: Sequence[Path | float],
    *,
    inputs: Iterable[Path | Delayed] = (),
    outputs: Iterable[Path] = (),
    params: Mapping[str, object] | None = None,
    devices: int | None = None,
    threads: int | None = None,
    restartable: bool = False,
) -> Delayed:
    """An external program as a task, which shares a device like any other.

    It returns a `Delayed` for a `subprocess.CompletedProcess`, with the last 64 MiB of stdout and stderr as text. An
    exit code other than 0 raises a `subprocess.CalledProcessError`.

    Parameters
    ----------
    argv
        The program and its arguments. No shell reads them. It runs in the present directory and environment.
    inputs
        The files that it reads, whose sizes help to predict its memory, and any `Delayed` that it must wait for.
        Another command stands for that command's outputs.
    outputs
        The files that it writes, for the record.
    params
        Whatever else decides its memory, beyond its arguments and the sizes of its inputs.
    devices
        Reserve this many whole devices of one node instead of a share. With 0 it gets no GPU.
    threads
        The cores that it uses. It waits until its node has them free, and is told in `OMP_NUM_THREADS` and the like.
    restartable
        Whether gpuflow may stop it and start it again, to make room.
    """
    if isinstance(argv, str | bytes | os.PathLike) or not isinstance(argv, Iterable) or not (argv := list(argv)):
        raise InputError("argv must be a list of the program and its arguments, such as ['simulate', '--steps', '100']")
    if devices is not None and not _is_count(devices, 0):
        raise InputError(f"devices must be a whole number of devices, or None for a share of one, not {devices!r}")
    if threads is not None and not _is_count(threads, 1):
        raise InputError(f"threads must be a whole number of at least 1, not {threads!r}")
    if not isinstance(restartable, bool):
        raise InputError(f"restartable must be True or False, not {restartable!r}")
    if not isinstance(params, Mapping | None):
        raise InputError(f"params must be a dict, not a {type(params).__name__}")

    words = tuple(_text(str(word) if isinstance(word, numbers.Real) else word, "argv") for word in argv)
    if not words[0]:
        raise InputError("argv must begin with a program, not with an empty string")
    needs = _listed(inputs, "inputs")
    dependencies = [need for need in needs if isinstance(need, Delayed)]
    input_paths = [_text(need, "inputs") for need in needs if not isinstance(need, Delayed)]
    input_paths += [path for dependency in dependencies for path in _outputs_of(dependency)]
    output_paths = [_text(path, "outputs") for path in _listed(outputs, "outputs")]

    files = {spelling for path in input_paths + output_paths for spelling in (path, os.path.relpath(path or "."))}
    kind, arguments = read_command_line(words, files)
    env = users_environment()
    named = [(str(name), value) for name, value in (params or {}).items()]
    secrets = secrets_in([*named, ("argv", list(words)), *name_arguments(words[1:]), *env.items()])
    description = Description(
        kind,
        features_from([*named, *arguments]),
        paths=tuple(map(os.path.abspath, input_paths)),
        devices=None if devices is None else int(devices),
        external=True,
        restartable=restartable or None,  # One that has failed for want of memory still runs again.
        threads=None if threads is None else int(threads),
        secrets=secrets,
    )
    program = Program(words, description, os.getcwd(), env, outputs=tuple(map(os.path.abspath, output_paths)))
    # A program has effects, so the same command given twice is two tasks.
    key = f"{kind.name}-{uuid.uuid4().hex}"
    task: Delayed = delayed(program, name=kind.name, traverse=False)(*dependencies, dask_key_name=key)
    return task


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least


def _listed(given: object, name: str) -> list[object]:
    if isinstance(given, str | bytes | os.PathLike | Delayed):
        return [given]
    if not isinstance(given, Iterable):
        raise InputError(f"{name} must be a list of paths, not a {type(given).__name__}")
    return list(given)


def _text(value: object, name: str) -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        advice = "; to wait for it, name it in inputs" if isinstance(value, Delayed) else ""
        raise InputError(f"{name} must hold strings or paths, not a {type(value).__name__}{advice}")
    if "\0" in (text := os.fsdecode(value)):
        raise InputError(f"{name} must not hold a NUL character")
    return text


def _outputs_of(dependency: Delayed) -> tuple[str, ...]:
    function = getattr(dependency.dask.get(dependency.key), "func", None)
    return function.outputs if isinstance(function, Program) else ()
