"""The kind and the features of an external program, from its command line."""

import hashlib
import math
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice

from gpuflow.records import Features
from gpuflow.tasks import Kind, redact_argv
from gpuflow.tasks.features import MAX_FEATURES, Collector
from gpuflow.tasks.redaction import HIDDEN

#: Programs that say nothing of the work: it is in the script, module or code that they are given.
_INTERPRETER = re.compile(r"python[\d.]*|pypy3?|(ba|da|z|k)?sh|Rscript|julia|perl|ruby|node")
_OPTION = re.compile(r"--?([A-Za-z][\w.-]*)")
_SETTING = re.compile(r"-{0,2}([A-Za-z][\w.-]*)=(.*)")
_NUMBER = re.compile(r"\d[\d_]*(?:\.\d+)?(?:e[+-]?\d+)?")


def read_command_line(argv: Sequence[str], files: Collection[str]) -> tuple[Kind, list[tuple[str, object]]]:
    """Its kind, and its arguments by name. Those that name `files` are left out: they differ in every task."""
    program, *arguments = redact_argv(argv)
    name = os.path.basename(program)
    source = shutil.which(argv[0])
    fields: list[tuple[str, object]] = []
    subject = next((index for index, argument in enumerate(arguments) if not argument.startswith("-")), None)
    if _INTERPRETER.fullmatch(name) and subject is not None:
        if subject and re.fullmatch(r"-[a-z]*c", arguments[subject - 1]):
            # Code that differs only in its numbers is one kind of work at several sizes.
            code = arguments[subject]
            name += f"-c-{digest(_NUMBER.sub('0', code))[:8]}"
            fields += [(f"number{index}", number) for index, number in enumerate(_NUMBER.findall(code)[:8])]
        else:
            name = os.path.basename(arguments[subject])
            source = argv[subject + 1]
        arguments = arguments[subject + 1 :]
    fields += [(label, value) for label, value in name_arguments(arguments) if value not in files and value != HIDDEN]
    code_hash = hash_file(source) if source else None
    return Kind(name=name, version=code_hash, function=name, code_hash=code_hash), fields


def features_from(fields: Iterable[tuple[str, object]]) -> Features:
    """As a Python task's arguments are read, except that text which spells a number is that number."""
    collector = Collector()
    collector.add_fields("", ((name, _as_number(value)) for name, value in fields), 0)
    return dict(islice(collector.features.items(), MAX_FEATURES))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def hash_file(path: str) -> str | None:
    """None for what is not a readable file here, such as a program that only the workers have."""
    try:
        status = os.stat(path)
        return _hash_contents(os.path.abspath(path), status.st_size, status.st_mtime_ns) if status.st_size else None
    except OSError:
        return None


@lru_cache(maxsize=256)
def _hash_contents(path: str, _size: int, _mtime_ns: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def name_arguments(arguments: Sequence[str]) -> Iterator[tuple[str, object]]:
    """`--n 5`, `--n=5` and `n=5` are all `n`. The others count from `arg1`."""
    option, position = None, 0
    for argument in arguments:
        next_option = _OPTION.fullmatch(argument)
        setting = _SETTING.fullmatch(argument)
        if option and (next_option or setting):
            yield option, 1
        if setting:
            yield setting[1], setting[2]
        elif option and not next_option:
            yield option, argument
        elif not next_option:
            position += 1
            yield f"arg{position}", argument
        option = next_option[1] if next_option else None
    if option:
        yield option, 1


def _as_number(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = "".join(value)  # A subclass may have its own idea of every conversion.
    try:
        return float(text) if math.isfinite(float(text)) else text
    except ValueError:
        return text
