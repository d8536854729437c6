"""Keeping secrets out of records: those that are known by value, and those that names and shapes give away."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

from gpuflow.records import Row
from gpuflow.tasks.fingerprints import Fingerprint, fingerprints_of, known_fingerprints
from gpuflow.tasks.secrets import places_in, spans_in

HIDDEN = "***"

#: The columns, of any table, that users' text can reach. The others hold gpuflow's own ids and words.
_TEXT_COLUMNS = (
    *("key", "kind", "function", "features", "error", "input_files", "output_files", "extra"),
    *("message", "name", "command", "settings", "environment"),
)
#: History is found by these, so a task's secret that may be a mere word is left in them.
_KIND_COLUMNS = ("kind", "function")
#: Of a secret that the end of a message cuts off, fewer characters are no loss.
_SHORTEST_STUMP = 4

# The user's part ends at the last "@" before the path, but a password may hold a stray "/".
_URL_USER = re.compile(r"(?<=://)(?:[^\s/]{1,2048}|[^\s/:@]{1,256}:(?!\d+/)[^\s@]{1,2048})@")
_URL_QUERY = re.compile(r"(://[^\s?'\"]{0,2048})\?[^\s'\"]*")
_KNOWN_TOKEN = re.compile(
    r"(?<=Bearer )[\w.~+/=-]{8,}"
    r"|\b(?:gh[pousr]_|github_pat_|glpat-|hf_|sk-|xox[abprs]-|AKIA|ASIA|eyJ)(?=[\w-]{0,64}[A-Z0-9])[A-Za-z0-9-]{16}[\w.-]*"
)
_LABEL = re.compile(r"[\w .+:<>-]{0,32}")
_RANDOM_RUN = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z\d]{16}")


def is_label(text: str) -> bool:
    """Whether a string is short and word-like, such as "float32" or "resnet-50"."""
    return _LABEL.fullmatch(text) is not None and _RANDOM_RUN.search(text) is None


def hash_text(text: str) -> str:
    """Equal strings stay equal, which is all that a model needs. Only the start is read, to bound the cost."""
    return "#" + hashlib.blake2b(f"{len(text)}:{text[:4096]}".encode(errors="replace"), digest_size=4).hexdigest()


def redact_urls(text: str) -> str:
    """Drop the user, the password and the query, which signs a pre-signed URL."""
    return _URL_QUERY.sub(r"\1", _URL_USER.sub("", text)) if "://" in text else text


def redact_known(text: str) -> str:
    """Hide the secrets that this process knows by value."""
    return _without(known_fingerprints(), text)


def redact_text(text: str) -> str:
    """Hide known secrets, URL credentials, well-known forms of token, and values named like a password."""
    text = _KNOWN_TOKEN.sub(HIDDEN, redact_urls(redact_known(text)))
    return _hide(text, [(start, end) for _, start, end in spans_in(text)])


def redact_argv(argv: Sequence[str]) -> list[str]:
    """A command line without its secrets, as in `--token X`, `--token=X` and `TOKEN=X`."""
    places = places_in(argv)
    return [
        argument[: places[index][1]] + HIDDEN if index in places else redact_text(argument)
        for index, argument in enumerate(argv)
    ]


def redact_row(row: Row, secrets: Sequence[str] = ()) -> Row:
    """A row without any known secret, nor those of its own task. The given row is not changed."""
    fingerprints = known_fingerprints()
    if secrets:
        fingerprints += tuple(each for secret in secrets for each in fingerprints_of(secret))
        if error := row.get("error"):
            row = {**row, "error": _without_stump(error, secrets)}
    if not fingerprints:
        return row
    # Nearly every row holds none, which one search of all its text shows.
    texts: list[str] = []
    _gather(map(row.get, _TEXT_COLUMNS), texts)
    whole = "\0".join(texts)
    found = [each for each in fingerprints if each.tail in whole and any(each.spans_in(whole))]
    if not found:
        return row
    distinct = [each for each in found if not each.stands_alone or each in known_fingerprints()]
    return row | {
        name: _redacted(row[name], distinct if name in _KIND_COLUMNS else found, distinct)
        for name in _TEXT_COLUMNS
        if name in row
    }


def _gather(values: Iterable[Any], texts: list[str]) -> None:
    for value in values:
        if value is None or type(value) is float:
            continue
        if isinstance(value, str):
            texts.append(value)
        elif isinstance(value, dict):
            texts += map(str, value)
            _gather(value.values(), texts)
        elif isinstance(value, list | tuple):
            _gather(value, texts)


def _redacted(value: Any, in_values: Sequence[Fingerprint], in_keys: Sequence[Fingerprint]) -> Any:
    if isinstance(value, str):
        return _without(in_values, value)
    if isinstance(value, dict):
        return {_redacted(key, in_keys, ()): _redacted(item, in_values, in_keys) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(item, in_values, in_keys) for item in value]
    return value


def _without(fingerprints: Sequence[Fingerprint], text: str) -> str:
    return _hide(text, [span for each in fingerprints if each.tail in text for span in each.spans_in(text)])


def _without_stump(text: str, secrets: Sequence[str]) -> str:
    """A worker shortens a long error before the scheduler sees it, perhaps in the middle of a secret."""
    for secret in secrets:
        start = max(len(text) - len(secret), -1)
        while len(secret) > _SHORTEST_STUMP and (start := text.find(secret[:_SHORTEST_STUMP], start + 1)) >= 0:
            if secret.startswith(text[start:]):
                return text[:start] + HIDDEN
    return text


def _hide(text: str, spans: list[tuple[int, int]]) -> str:
    kept, position = [], 0
    for start, end in sorted(spans):
        if start >= position:
            kept += [text[position:start], HIDDEN]
        position = max(position, end)
    return "".join([*kept, text[position:]])
