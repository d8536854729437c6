"""Keeping secrets out of the store, as far as names and shapes give them away."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

HIDDEN = "***"

# Matched against a name in snake case. `max_tokens`, `tokenizer` and `author` are no secrets.
_SECRET_NAME = re.compile(
    r"password|passwd|passphrase|credential|(^|_)secrets?(_|$)"
    r"|(token|secret|apikey|accesskey|authorization)$|(^|_)(key|key_id|pwd|pass|auth|cookies?|signature|sig)$"
)
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[-. ]")
# The user's part ends at the last "@" before the path, but a password may hold a stray "/".
_URL_USER = re.compile(r"(?<=://)(?:[^\s/]{1,2048}|[^\s/:@]{1,256}:(?!\d+/)[^\s@]{1,2048})@")
_URL_QUERY = re.compile(r"(://[^\s?'\"]{0,2048})\?[^\s'\"]*")
_NAME_AND_SIGN = re.compile(r"""(?<![\w.-])(?:(--[\w.-]{1,64}) +(?!-)|([\w.-]{1,64})["']?(?: ?= ?|: ?))""")
_VALUE = re.compile(r""""[^"]*"|'[^']*'|(?:(?:Bearer|Basic|Token) +)?[^\s,;&)}'"]+""")
_KNOWN_TOKEN = re.compile(
    r"(?<=Bearer )[\w.~+/=-]{8,}"
    r"|\b(?:gh[pousr]_|github_pat_|glpat-|hf_|sk-|xox[abprs]-|AKIA|ASIA|eyJ)(?=[\w-]{0,64}[A-Z0-9])[A-Za-z0-9-]{16}[\w.-]*"
)
_LABEL = re.compile(r"[\w .+:<>-]{0,32}")
_RANDOM_RUN = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z\d]{16}")


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(_WORD_BREAK.sub("_", name).lower()) is not None


def secrets_in(named_values: Iterable[tuple[str, object]]) -> tuple[str, ...]:
    """The values that are secret by their own name, or by a name within them, as in `storage_options`."""
    found: dict[str, None] = {}
    pending = [(is_secret_name(name), value, 0) for name, value in named_values]
    for is_secret, value, depth in pending:
        if isinstance(value, str):
            if is_secret and value:
                found[value] = None
        elif depth < 6 and isinstance(value, Mapping):
            pending += [(is_secret or is_secret_name(str(name)), item, depth + 1) for name, item in value.items()]
        elif depth < 6 and isinstance(value, list | tuple):
            pending += [(is_secret, item, depth + 1) for item in value]
    return tuple(found)


def is_label(text: str) -> bool:
    """Whether a string is short and word-like, such as "float32" or "resnet-50"."""
    return _LABEL.fullmatch(text) is not None and _RANDOM_RUN.search(text) is None


def hash_text(text: str) -> str:
    """Equal strings stay equal, which is all that a model needs. Only the start is read, to bound the cost."""
    return "#" + hashlib.blake2b(f"{len(text)}:{text[:4096]}".encode(errors="replace"), digest_size=4).hexdigest()


def redact_urls(text: str) -> str:
    """Drop the user, the password and the query, which signs a pre-signed URL."""
    return _URL_QUERY.sub(r"\1", _URL_USER.sub("", text)) if "://" in text else text


def redact_text(text: str) -> str:
    """Hide URL credentials, well-known forms of token, and values named like a password."""
    text = _KNOWN_TOKEN.sub(HIDDEN, redact_urls(text))
    kept, position = [], 0
    for named in _NAME_AND_SIGN.finditer(text):
        name = named[1] or named[2]
        # In messages, a bare "key" is nearly always a task's or a dict's.
        if named.start() < position or name == "key" or not is_secret_name(name):
            continue
        if value := _VALUE.match(text, named.end()):
            kept += [text[position : named.end()], HIDDEN]
            position = value.end()
    return "".join([*kept, text[position:]])


def redact_argv(argv: Sequence[str]) -> list[str]:
    """A command line without its secrets, as in `--token X`, `--token=X` and `TOKEN=X`."""
    redacted = []
    follows_secret_option = False
    for argument in argv:
        name, sign, _ = argument.partition("=")
        is_secret = re.fullmatch(r"[\w.-]{1,64}", name) is not None and is_secret_name(name)
        if follows_secret_option and not argument.startswith("--"):
            redacted.append(HIDDEN)
        elif is_secret and sign:
            redacted.append(f"{name}={HIDDEN}")
        else:
            redacted.append(redact_text(argument))
        follows_secret_option = is_secret and not sign and name.startswith("-")
    return redacted
