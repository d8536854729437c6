"""WfCommons' WfFormat. From 1.5 on, a task's specification and its execution are apart; before, they are one object."""

import re
from typing import Any

from gpuflow.errors import InputError
from gpuflow.formats.quantities import BadQuantity, measure, moment
from gpuflow.formats.tables import check_size
from gpuflow.formats.traces import TracedTask
from gpuflow.records import Row

SOURCE = "wfformat"

_JOULES_PER_KWH = 3.6e6
_SERIAL = re.compile(r"_(?:ID)?\d+$")
_PROGRAM = re.compile(r"[\w./+:-]{1,200}")
_INTERPRETER = re.compile(r"python[\d.]*|(ba|z)?sh|Rscript|perl|java|julia")
_SHAPES: dict[type, str] = {dict: "an object", list: "a list", str: "a text"}


def is_instance(document: object) -> bool:
    return isinstance(document, dict) and isinstance(document.get("workflow"), dict)


def read(document: Row) -> list[TracedTask]:
    workflow = document["workflow"]
    specification, execution = (_get(workflow, part, dict) for part in ("specification", "execution"))
    if specification and not execution:
        raise InputError("this WfFormat file specifies a workflow, but records no execution of it")
    entries = _objects(specification, "tasks") or _objects(workflow, "tasks") or _objects(workflow, "jobs")
    check_size(len(entries))
    if execution:
        specified, executed = (_by_id(_objects(part, "tasks")) for part in (specification, execution))
        # A task that was specified but has no record of running is kept, as `lost`.
        entries = [specified.get(key, {}) | executed.get(key, {"lost": True}) for key in specified | executed]
    sizes = {_get(file, "id", str): _number(file, "sizeInBytes") for file in _objects(specification, "files")}
    # Before 1.5, a parent is given by its name.
    positions = {_get(entry, field, str): index for field in ("name", "id") for index, entry in enumerate(entries)}
    tasks = []
    for index, entry in enumerate(entries):
        try:
            parents = [positions[name] for name in map(str, _get(entry, "parents", list)) if name in positions]
            tasks.append(TracedTask(_row(entry, sizes), parents=sorted(set(parents) - {index})))
        except InputError as error:
            raise InputError(f"in task {str(entry.get('id', entry.get('name', index + 1)))[:60]!r}, {error}") from None
    return tasks


def _row(entry: Row, sizes: dict[str, float | None]) -> Row:
    # Before 1.4, the names gave no units, and memory was in kB.
    duration_s = _number(entry, "runtimeInSeconds" if "runtimeInSeconds" in entry else "runtime")
    peak_bytes = _number(entry, "memoryInBytes") or _number(entry, "memory", 1000) or 0
    energy_j = _number(entry, "energyInKWh", _JOULES_PER_KWH) or _number(entry, "energy", _JOULES_PER_KWH)
    started_at = moment(_get(entry, "executedAt", str))
    files = {way: _files(entry, way, sizes) for way in ("input", "output")}
    return {
        "kind": _kind(entry),
        "key": _get(entry, "id", str) or _get(entry, "name", str) or None,
        "status": "lost" if entry.get("lost") is True else "ok",
        "worker": next(map(str, _get(entry, "machines", list)), None) or _get(entry, "machine", str) or None,
        "started_at": started_at,
        "ended_at": None if started_at is None or duration_s is None else started_at + duration_s,
        "duration_s": duration_s,
        "backend": "host",
        "peak_bytes": round(peak_bytes) or None,
        "energy_j": energy_j,
        "input_files": files["input"] or None,
        "output_files": files["output"] or None,
    }


def _kind(entry: Row) -> str | None:
    """A name is often one task's own, and a program may be a whole script or a mere interpreter."""
    name, program = _get(entry, "name", str), _get(_get(entry, "command", dict), "program", str)
    program = program.rpartition("/")[2] if _PROGRAM.fullmatch(program) else ""
    if _INTERPRETER.fullmatch(program):
        program = ""
    if program and name.startswith(f"{program}_"):
        name = program
    kind: str = _get(entry, "category", str) or _SERIAL.sub("", name) or program
    return kind or None


def _files(entry: Row, way: str, sizes: dict[str, float | None]) -> list[Row]:
    found = {name: sizes.get(name) for name in map(str, _get(entry, f"{way}Files", list))}
    for file in _objects(entry, "files"):
        if _get(file, "link", str).lower() == way:
            size = _number(file, "sizeInBytes" if "sizeInBytes" in file else "size")
            found[_get(file, "path", str) + _get(file, "name", str)] = size
    return [{"path": name, "size": size and round(size), "mtime": None} for name, size in sorted(found.items())]


def _by_id(entries: list[Row]) -> dict[str, Row]:
    by_id: dict[str, Row] = {}
    for entry in entries:
        key = _get(entry, "id", str) or _get(entry, "name", str)
        if by_id.setdefault(key, entry) is not entry:
            raise InputError(f"two tasks have the id {key[:60]!r}")
    return by_id


def _get(parent: Row, name: str, shape: type) -> Any:
    """Empty if it is absent."""
    value = parent.get(name)
    if value is None:
        return shape()
    if shape is str and isinstance(value, int):
        return str(value)
    if not isinstance(value, shape):
        raise InputError(f"WfFormat's {name!r} must be {_SHAPES[shape]}, not {str(value)[:40]!r}")
    return value


def _objects(parent: Row, name: str) -> list[Row]:
    return [_get({name: item}, name, dict) for item in _get(parent, name, list)]


def _number(parent: Row, name: str, scale: float = 1.0) -> float | None:
    if (value := parent.get(name)) in (None, ""):
        return None
    try:
        return measure(value, {}, scale)
    except BadQuantity as problem:
        raise InputError(f"{name!r} is {str(value)[:40]!r}, {problem}") from None
