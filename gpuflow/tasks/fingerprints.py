"""The secrets that this process knows of, and where a text holds them.

They are kept as fingerprints, so that a client or a worker can tell the scheduler what to hide without handing it over.
"""

import hashlib
import json
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, quote_plus

from gpuflow.tasks.secrets import secrets_in

#: Anything shorter stands in ordinary text by chance, and so does one of these.
_SHORTEST = 4
_COMMONPLACE = re.compile(
    r"(?i)true|false|none|null|auto|default|anon|anonymous|google_default|cloud|cache|browser|basic|bearer|enabled"
    r"|disabled|required|unset|empty|pass|password|secret|token|user|root|admin|guest|test|testing|demo|dummy|example"
    r"|data|file|local|error|changeme|postgres|\W+"
)
#: A shorter secret, or one that may be a word or a number, counts only where it stands alone.
_SHORTEST_DISTINCT = 6
_WORD = re.compile(r"[A-Za-z][a-z]{0,14}|[A-Z]{1,15}|\d{1,11}")
#: Such a secret may follow an option's letter, as in `-psecret`, or an escape such as `\n`.
_WORD_START = re.compile(r"(?<![^\W_])|(?<=\W-[A-Za-z])|(?<=^-[A-Za-z])|(?<=\\[nrt])")
#: Each line of a longer one, such as a private key, is hidden by itself too.
_SHORTEST_LINE = 16
#: Each costs a search of every record. A task's own secrets are hidden in its records however many there are.
_MAX_RECENT = 64


class Fingerprint(NamedTuple):
    #: The last characters, by which candidates are found. Tokens of one issuer start alike.
    tail: str
    length: int
    digest: bytes
    stands_alone: bool

    def spans_in(self, text: str) -> Iterator[tuple[int, int]]:
        position = self.length - len(self.tail) - 1
        while (position := text.find(self.tail, position + 1)) >= 0:
            end = position + len(self.tail)
            start = end - self.length
            if self.stands_alone and (text[end : end + 1].isalnum() or not _WORD_START.match(text, start)):
                continue
            if _digest(text[start:end]) == self.digest:
                yield start, end


@lru_cache(maxsize=1024)
def fingerprints_of(secret: str) -> tuple[Fingerprint, ...]:
    """One for each way in which a message, a URL or a shell would spell it. None if it is commonplace."""
    secret = secret.strip()
    if len(secret) < _SHORTEST or _COMMONPLACE.fullmatch(secret):
        return ()
    data = secret.encode(errors="replace")
    escaped = repr(secret + '"')[1:-2]
    spellings = {secret, repr(secret)[1:-1], escaped, repr(escaped)[1:-1], repr(data)[2:-1], json.dumps(secret)[1:-1]}
    spellings |= {quote(data), quote(data, safe=""), quote_plus(data), secret.replace("'", "'\"'\"'")}
    spellings.update(line for line in map(str.strip, secret.splitlines()[:_MAX_RECENT]) if len(line) >= _SHORTEST_LINE)
    stands_alone = len(secret) < _SHORTEST_DISTINCT or _WORD.fullmatch(secret) is not None
    return tuple(
        Fingerprint(text[-min(max(len(text) // 5, 1), 4) :], len(text), _digest(text), stands_alone)
        for text in sorted(spellings)
    )


def _digest(text: str) -> bytes:
    return hashlib.blake2s(text.encode(errors="replace"), digest_size=8).digest()


class _KnownSecrets:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._environment: object = None
        self._own: tuple[Fingerprint, ...] = ()
        #: Those of environments and command lines.
        self._lasting: dict[Fingerprint, None] = {}
        #: Those of tasks, the latest last.
        self._recent: dict[Fingerprint, None] = {}
        self._all: tuple[Fingerprint, ...] = ()

    def own(self) -> tuple[Fingerprint, ...]:
        # Comparing the dict behind `os.environ` takes a microsecond, and reading it through takes a hundred.
        environment = getattr(os.environ, "_data", os.environ)
        if environment != self._environment:
            seen = dict(environment)
            named = [*os.environ.copy().items(), ("", sys.orig_argv)]
            found = (each for pair in named for secret in secrets_in([pair]) for each in fingerprints_of(secret))
            self._own = tuple(each for each in found if each.length >= _SHORTEST_DISTINCT)
            self.add_lasting(self._own)
            self._environment = seen
        return self._own

    def all(self) -> tuple[Fingerprint, ...]:
        self.own()
        return self._all

    def add_lasting(self, fingerprints: Iterable[Fingerprint]) -> None:
        with self._lock:
            self._lasting.update(dict.fromkeys(fingerprints))
            self._all = (*self._lasting, *self._recent)

    def add_recent(self, fingerprints: Iterable[Fingerprint]) -> None:
        with self._lock:
            for fingerprint in fingerprints:
                self._recent[fingerprint] = self._recent.pop(fingerprint, None)
            while len(self._recent) > _MAX_RECENT:
                del self._recent[next(iter(self._recent))]
            self._all = (*self._lasting, *self._recent)


_KNOWN = _KnownSecrets()


def own_fingerprints() -> tuple[Fingerprint, ...]:
    """Of the secrets in this process's environment and command line."""
    return _KNOWN.own()


def known_fingerprints() -> tuple[Fingerprint, ...]:
    return _KNOWN.all()


def learn_fingerprints(fingerprints: Iterable[Fingerprint]) -> None:
    """Hide another process's secrets too, from now on."""
    _KNOWN.add_lasting(fingerprints)


def learn_secrets(secrets: Iterable[str]) -> None:
    """Hide a task's secrets beyond its own records. One that may be a word is left alone there."""
    _KNOWN.add_recent(each for secret in secrets for each in fingerprints_of(secret) if not each.stands_alone)
