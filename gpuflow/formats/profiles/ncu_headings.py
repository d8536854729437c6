"""The heading above each launch or summary in ncu's text: the kernel's name, its shape, and facts about the launch."""

import re
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from gpuflow.formats.profiles.kernels import Line

#: What follows a kernel's name, with commas between. Versions differ in which they print, and in the order.
_FACT = re.compile(
    r"(?P<what>Context|Green Context|Stream|Device|CC|Invocations|Block Size|Grid Size) (?P<value>\d\S*)"
    r"|(?P<invocations>\d\S*) invocations?"
    r"|\d{4}-\S+-\d\d [\d:]+"
)
_SHAPE = re.compile(r" ?(\([^()]*\))x(\([^()]*\))$")
#: Every heading has one of these, wherever its lines were broken.
_MARK = re.compile(r"\b(Context|Stream|Device|Size)( \d| *$)|nvocations?\b|\d\)x\(\d")
#: The lines around a heading: banners, the process, the device, rules, sections and the columns of metrics.
_FRAME = re.compile(r"\s*(==|\[\d+\] |---|Section:|Metric Name|Device \d+, CC [\d.]+\s*$|$)|.*\S {2,}\S")
_ENDS_WITH_A_WORD = re.compile(r"(,|\b(Context|Stream|Device|CC|Invocations|Size))$")
_NAME_ALONE = re.compile(r"\s*(void|(void )?[A-Za-z_][\w:]*\w)\s*")
#: The facts take at most this many lines on either side of their mark, and a templated name the next.
_FACT_LINES = 2
_NAME_LINES = 200


class Heading(NamedTuple):
    name: str
    facts: dict[str, str]

    @property
    def lacks_its_start(self) -> bool:
        name = self.name
        is_unopened = name.count(")") > name.count("(") or name.count(">") > name.count("<")
        is_of_the_facts = _FACT.fullmatch(name.partition(", ")[0]) is not None
        return is_unopened or is_of_the_facts or not (name[:1].isalpha() or name.startswith(("_", "<un", "(anon")))


def parse(line: str) -> Heading | None:
    if ", Stream " not in line and "nvocation" not in line:
        return None
    parts, facts = line.rstrip().split(", "), {}
    while len(parts) > 1 and (fact := _FACT.fullmatch(parts[-1])):
        parts.pop()
        if fact["what"] or fact["invocations"]:
            facts[fact["what"] or "Invocations"] = fact["value"] or fact["invocations"]
    name = ", ".join(parts).strip()
    if shape := _SHAPE.search(name):
        name = name[: shape.start()]
        facts["Grid Size"], facts["Block Size"] = shape.groups()
    is_summary = "Invocations" in facts and len(facts) > 1
    return Heading(name, facts) if is_summary or {"Context", "Stream"} <= facts.keys() else None


def unwrapped(lines: Sequence[str]) -> Iterator[Line]:
    """The numbered lines, with each heading on one. ncu breaks a long one between words, and a terminal anywhere."""
    done = 0
    for index, line in enumerate(lines):
        if index >= done and _is_mark(line) and (span := _heading_around(lines, index, done)):
            yield from enumerate(lines[done : span.start], done + 1)
            yield span.start + 1, _joined(lines[span])
            done = span.stop
    yield from enumerate(lines[done:], done + 1)


def _is_mark(line: str) -> bool:
    return _MARK.search(line) is not None and not _FRAME.match(line)


def _heading_around(lines: Sequence[str], mark: int, earliest: int) -> slice | None:
    first, last = mark, mark
    while first > max(earliest, mark - _NAME_LINES) and not _FRAME.match(lines[first - 1]):
        first -= 1
    while last < min(len(lines) - 1, mark + _FACT_LINES) and not _is_beyond(lines[last + 1]):
        last += 1
    for stop in range(last + 1, mark, -1):
        if _hangs_together(lines[first:stop]) and _only_heading(lines[first:stop]):
            return slice(first, stop)
        # Without indents to go by, the name shows whether it began further up.
        shortest = None
        for start in range(mark, first - 1, -1):
            if (heading := _only_heading(lines[start:stop])) is None:
                if start <= mark - _FACT_LINES:
                    break
                continue
            shortest = shortest or slice(start, stop)
            if not heading.lacks_its_start and not (start > first and _NAME_ALONE.fullmatch(lines[start - 1])):
                return slice(start, stop)
        if shortest:
            return shortest
    return None


def _hangs_together(lines: Sequence[str]) -> bool:
    """The rest of a broken line is indented further than its start, or not at all."""
    first, *others = (len(line) - len(line.lstrip(" ")) for line in lines)
    return first > 0 and first not in others


def _only_heading(lines: Sequence[str]) -> Heading | None:
    heading = parse(_joined(lines))
    return None if heading is None or ", Stream " in heading.name or "nvocations " in heading.name else heading


def _is_beyond(line: str) -> bool:
    return _FRAME.match(line) is not None and not line.lstrip().startswith("Device")


def _joined(lines: Sequence[str]) -> str:
    """Below an indented line, one that starts at the margin goes on in the middle of a word."""

    def join(text: str, line: str) -> str:
        is_mid_word = text[:1] == " " and line[:1] != " " and not _ENDS_WITH_A_WORD.search(text[-20:])
        return text + line if is_mid_word else f"{text.rstrip()} {line.lstrip()}"

    return reduce(join, lines)
