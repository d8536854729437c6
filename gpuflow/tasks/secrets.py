"""Finding secrets by the names that they go under: in arguments, in command lines and in text."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, Literal, TypeAlias
from urllib.parse import unquote

#: Of one task's values, about this many are looked at, the outermost first.
_MAX_VALUES = 1024
#: Of a longer list, only so many. It is data, or a command line with its options first.
_MAX_ITEMS = 64
#: Of a larger dict, only so many. An environment fits.
_MAX_FIELDS = 400
_MAX_DEPTH = 6
#: A smaller number under a name such as `pad_token` is a parameter.
_LEAST_NUMBER = 10**7
#: A longer string is data, and is not searched for names.
_MAX_SEARCHED_LENGTH = 4096
#: Their mappings hold data, and build or load each item that is asked for. Only their attributes are read.
_DATA_PACKAGES = frozenset({"fsspec", "h5netcdf", "h5py", "numpy", "shelve", "xarray", "zarr", "zict"})

# These are matched against a name in snake case. `max_tokens`, `tokenizer` and `author` are no secrets.
_SECRET_NAME = re.compile(
    r"password|passwd|passphrase|credential|(^|_)secrets?(_|$)"
    r"|(token|secret|apikey|accesskey|secretkey|privatekey|authorization)(_?\d+)?$"
    r"|(^|_)(key|key_id|api_keys|pwd|pass|auth|cookies?|signature|sig|jwt)$|_pat$"
)
_CREDENTIAL_KEY = re.compile(
    r"(api|access|secret|private|licen[cs]e|account|app|application|client|auth|encryption|signing|master|admin"
    r"|session|subscription|service|consumer|shared|sas|ssh|aws)_key"
)
_AMBIGUOUS_NAME = re.compile(r"(^|_)(key|key_id|signature|sig)$")
#: Such a name says where a secret is or whose, or speaks of a filter or a step.
_PUBLIC_NAME = re.compile(
    r"(^|_)(file|path|dir|directory|name|user|username|host|port|region|type|method"
    r"|(low|high|band|first|second|forward|backward|render)_pass)$"
)
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[-. ]")
#: Letters after digits, which "sample_0012", "layer3" and "20240101T1200" lack.
_RANDOM = re.compile(r"(?=[A-Za-z\d]{8})[A-Za-z\d]*\d[A-Za-z]\d*[A-Za-z]")
_FILE_NAME = re.compile(r"\.[A-Za-z]\w{0,7}$")

_NAME_AND_SIGN = re.compile(
    r"""(?<![\w.-])(?:(--?[\w.-]{2,64})(?:["'], b?(?=["'][^-])| +(?!-))|([\w.-]{1,64})["']?(?: ?= ?|: ?))"""
)
_VALUE = re.compile(r""""[^"]*"|'[^']*'|(?:(?:Bearer|Basic|Token) +)?[^\s,;&)}'"]+""")
#: Between two arguments: in a shell's line, in Python's list, or in `places_in`.
_GAP = r"""(?:['"]?,? +['"]?|\0)"""
#: Options whose own names give nothing away, up to where the password starts.
_PROGRAMS_OPTION = re.compile(
    rf"\bcurl\b[^\n;|]{{0,1024}}?{_GAP}(?:-[a-zA-Z]{{0,4}}[uU]|--user|--proxy-user){_GAP}?[^\s:\0]{{0,256}}:(?!//)"
    rf"|\b(?:mysql|mariadb)[\w-]{{0,16}}[^\n;|]{{0,1024}}?{_GAP}-p(?=[^\s\0])(?!['\"][,\]])"
    rf"|\bsshpass{_GAP}-p{_GAP}?"
)
_URL_PASSWORD = re.compile(r"://[^\s/:@]{0,256}:(?!\d+/)([^\s@]{1,2048})@")
#: What comes before the secret itself in a header, or in "user:password".
_PREAMBLE = re.compile(r"(?i:bearer|basic|token) +|[\w.@-]+:(?!//)")


#: What a name says of its value. A `key` is more often a column or a dataset than a credential: it is ambiguous, and
#: its value has to look like one.
_Naming: TypeAlias = Literal["nothing", "public", "ambiguous", "secret"]
#: A name, its value, what the names above it said, and its depth.
_Member: TypeAlias = tuple[str, Any, _Naming, int]


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(_snake_case(name)) is not None


def secrets_in(named_values: Iterable[tuple[str, object]]) -> tuple[str, ...]:
    """The values that are secret by their own name, or by a name within them.

    That is a key as in `storage_options`, an object's attribute, or an option in a command line.
    """
    found: list[str] = []
    pending: list[_Member] = [(name, value, "nothing", 0) for name, value in named_values]
    for name, value, inherited, depth in pending:
        cls: type = type(value)
        if (sort := _sort_of(cls)) is None:
            continue
        naming = _naming(name)
        if naming == "nothing" or (naming == "ambiguous" and inherited == "secret"):
            naming = inherited
        try:
            if sort is int:
                if naming == "secret" and ("passw" in name.lower() or value >= _LEAST_NUMBER):
                    found.append(str(value))
            elif sort is str:
                found += _secrets_of(name, value, naming)
            elif depth < _MAX_DEPTH and len(pending) < _MAX_VALUES:
                if sort is list:
                    pending += _items(value, naming, depth + 1)
                    found += _secrets_of_command(value)
                else:
                    pending += _fields(name, value if sort is dict else _attributes(value), naming, depth + 1)
        except Exception:  # an argument may be any object, and may do anything when looked at
            continue
    return tuple(dict.fromkeys(filter(None, found))) if found else ()


def spans_in(text: str) -> Iterator[tuple[str, int, int]]:
    """The name, start and end of each value that a text names like a secret. They may overlap."""
    for named in _NAME_AND_SIGN.finditer(text):
        name = named[1] or named[2]
        # In messages, a bare "key" is nearly always a task's or a dict's.
        if name != "key" and is_secret_name(name) and (value := _VALUE.match(text, named.end())):
            yield name, *value.span()
    for option in _PROGRAMS_OPTION.finditer(text):
        if value := _VALUE.match(text, option.end()):
            yield "password", *value.span()


def places_in(argv: Sequence[str]) -> dict[int, tuple[str, int]]:
    """By the index of each argument that ends in a secret: the secret's name, and where in the argument it starts."""
    places: dict[int, tuple[str, int]] = {}
    for index, argument in enumerate(argv):
        name, sign, _ = argument.partition("=")
        if len(name) > 64 or not is_secret_name(name) or not re.fullmatch(r"[\w.-]+", name):
            continue
        if sign:
            places.setdefault(index, (name, len(name) + 1))
        elif name.startswith("-") and index + 1 < len(argv) and not argv[index + 1].startswith("--"):
            places[index + 1] = name, 0
    line = "\0".join(argument.replace(" ", "_") for argument in argv)
    for option in _PROGRAMS_OPTION.finditer(line):
        before = line[: option.end()]
        places.setdefault(before.count("\0"), ("password", len(before.rpartition("\0")[2])))
    return places


@lru_cache(maxsize=256)
def _sort_of(cls: type) -> type | None:
    """The plain type that a value is read as, or None if it holds no secret."""
    if cls is int:
        return int
    if issubclass(cls, str | bytes | os.PathLike):
        return str
    if issubclass(cls, Mapping) and cls.__module__.partition(".")[0] not in _DATA_PACKAGES:
        return dict
    if issubclass(cls, list | tuple | set | frozenset) and not hasattr(cls, "_fields"):
        return list
    is_opaque = cls.__module__ == "builtins" or issubclass(cls, type) or hasattr(cls, "shape")
    return None if is_opaque else object


def _items(items: Any, naming: _Naming, depth: int) -> list[_Member]:
    if not items or (naming != "secret" and type(next(iter(items))) in (int, float, slice)):
        return []
    if type(items) is tuple and len(items) == 2 and type(items[0]) is str and is_secret_name(items[0]):
        return [(items[0], items[1], naming, depth)]  # a header, or an item of a dict
    return [("", item, naming, depth) for item in islice(items, _MAX_ITEMS) if type(item) is not int]


def _fields(name: str, fields: Mapping[Any, Any], naming: _Naming, depth: int) -> list[_Member]:
    # Among a file system's options, `key` is the account's.
    account_key = "key" if name.endswith("storage_options") or "secret" in fields else None
    inherited: _Naming = "secret" if naming == "secret" else "nothing"
    named = ((key if type(key) is str else "", item) for key, item in islice(fields.items(), _MAX_FIELDS))
    return [(key, item, "secret" if key == account_key else inherited, depth) for key, item in named]


def _attributes(value: Any) -> Mapping[str, Any]:
    """No property is evaluated."""
    if isinstance(value, tuple):
        return dict(zip(getattr(value, "_fields", ()), value, strict=False))
    if fields := getattr(type(value), "__dataclass_fields__", None):
        return {name: getattr(value, name, None) for name in fields}
    return getattr(value, "__dict__", {})


def _secrets_of(name: str, value: str | bytes | os.PathLike[str], naming: _Naming) -> Sequence[str]:
    if naming != "secret" and not (isinstance(value, str) and len(value) <= _MAX_SEARCHED_LENGTH):
        return ()
    text = os.fsdecode(value)
    if not _is_secret(name, text, naming):
        return _secrets_within(text)
    return *_with_core(text), *_secrets_within(text[:_MAX_SEARCHED_LENGTH])


def _with_core(secret: str) -> tuple[str, ...]:
    preamble = _PREAMBLE.match(secret)
    return (secret, secret[preamble.end() :]) if preamble else (secret,)


def _secrets_of_command(items: Any) -> list[str]:
    if len(items) < 2 or not any(type(item) is str and item[:1] == "-" for item in islice(items, _MAX_ITEMS)):
        return []
    argv = [str(item) if type(item) in (str, int) else "" for item in islice(items, _MAX_ITEMS)]
    named = ((name, argv[index][start:]) for index, (name, start) in places_in(argv).items())
    return [secret for name, text in named for secret in _secrets_of(name, text, _naming(name))]


@lru_cache(maxsize=4096)
def _secrets_within(text: str) -> tuple[str, ...]:
    if not any(sign in text for sign in " =:"):
        return ()
    named = ((name, text[start:end].strip("'\"")) for name, start, end in spans_in(text))
    found = [secret for name, value in named if _is_secret(name, value, _naming(name)) for secret in _with_core(value)]
    return *found, *(unquote(password) for password in _URL_PASSWORD.findall(text))


def _is_secret(name: str, text: str, naming: _Naming) -> bool:
    if naming == "ambiguous":
        return _RANDOM.search(text[:256]) is not None and _FILE_NAME.search(text) is None
    return naming == "secret" and not (name.lower() == "pwd" and text.startswith("/"))


@lru_cache(maxsize=4096)
def _naming(name: str) -> _Naming:
    words = _snake_case(name)
    if _PUBLIC_NAME.search(words):
        return "public"
    if not is_secret_name(name):
        return "nothing"
    # In an environment, and only there, names are in capitals and a key is a credential.
    is_ambiguous = _AMBIGUOUS_NAME.search(words) and not _CREDENTIAL_KEY.search(words) and not name.isupper()
    return "ambiguous" if is_ambiguous else "secret"


def _snake_case(name: str) -> str:
    return _WORD_BREAK.sub("_", name).lower()
