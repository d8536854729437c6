"""Digits as any locale prints them: with a point or a comma as the decimal mark, and thousands grouped or not."""

import re

#: Separators of thousands that are never a decimal mark. ncu can print the first byte only of a wide one.
_GAP = re.compile(r"(?<=\d)[ '_\u2019\u00a0\u2009\u202f\ufffd](?=\d{3}(?!\d))")
_EITHER_WAY = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_WRITTEN_WITH = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?"),
}


def without_gaps(text: str) -> str:
    return _GAP.sub("", text)


def possible_marks(digits: str) -> list[str]:
    """The decimal marks with which the digits spell a number."""
    return [mark for mark, form in _WRITTEN_WITH.items() if form.fullmatch(digits)]


def is_ambiguous(digits: str) -> bool:
    """As 1,024 is, which may be about one or about a thousand."""
    return _EITHER_WAY.fullmatch(digits) is not None


def as_python(digits: str, mark: str) -> str:
    """What `float` takes."""
    return digits.replace("," if mark == "." else ".", "").replace(mark, ".")
