"""Which rule wrote a Snakemake benchmark that does not say: by the workflow's own patterns, or else by its path."""

import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

_BENCHMARK_WORD = re.compile(r"(?:^|[._-])bench(?:mark)?s?(?=$|[._-])", re.IGNORECASE)
_SUFFIXES = re.compile(r"(\.(tsv|csv|txt|tab|jsonl?|log|parquet|gz|bz2|xz|zst|zip))+$", re.IGNORECASE)
_WORD = re.compile(r"([._-]?[^._-]+)")
#: A folder named `benchmarks` that lies further up is the project's, and not the workflow's.
_DEEPEST = 5

_SNAKEFILES = ("Snakefile", "snakefile", "*.smk", "rules/*.smk", "workflow/Snakefile", "workflow/rules/**/*.smk")
_RULE_OR_BENCHMARK = re.compile(
    r"^\s*(?:rule|checkpoint|use rule \w+ .*?\bas)\b *(?P<rule>\w*)(?: with)?\s*:"
    r"|^\s+benchmark:\s*(?:repeat\(\s*)?[\"'](?P<pattern>[^\"'\n]+)[\"']",
    re.MULTILINE,
)
_WILDCARD = re.compile(r"\{(?:[^{}]|\{[^{}]*\})*\}")


class RuleNames:
    """It looks at the files beside a benchmark, so that the name is the same whichever of them are imported."""

    def __init__(self) -> None:
        self._patterns: dict[Path, list[tuple[list[str], str]]] = {}
        self._words: dict[Path, tuple[Counter[str], Counter[tuple[str, int, str]]]] = {}

    def of(self, path: Path) -> str:
        path = Path(os.path.abspath(path))
        return self._declared(path) or self._from_layout(path)

    def _declared(self, path: Path) -> str | None:
        for folder in path.parents:
            if folder not in self._patterns:
                self._patterns[folder] = _benchmark_patterns(folder)
            relative = path.relative_to(folder).as_posix()
            if fitting := [each for each in self._patterns[folder] if _fits(relative, each[0])]:
                return max(fitting, key=lambda each: len("".join(each[0])))[1]
        return None

    def _from_layout(self, path: Path) -> str:
        """Nested folders are joined as Nextflow joins workflows, so that `tool:call` informs the rule `call`."""
        folders = path.parents[:_DEEPEST]
        top = next((depth for depth, folder in enumerate(folders) if _BENCHMARK_WORD.fullmatch(folder.name)), 0)
        if below := list(filter(None, map(self._without_wildcards, reversed(folders[:top])))):
            return ":".join(below)
        nearest = (self._without_wildcards(each) for each in (path, *folders))
        return next(filter(None, nearest), path.name)

    def _without_wildcards(self, path: Path) -> str:
        """A word is a wildcard's value if a name beside this one differs from it only in that word's numbers."""
        if path.parent not in self._words:
            names: set[str] = set()
            with suppress(OSError):
                names.update(map(_bare, os.listdir(path.parent)))
            self._words[path.parent] = (
                Counter(map(_form, names)),
                Counter((_form(name), *word) for name in names for word in enumerate(_WORD.findall(name))),
            )
        (forms, words), name = self._words[path.parent], _bare(path.name)
        form = _form(name)
        kept = (word for place, word in enumerate(_WORD.findall(name)) if words[form, place, word] == forms[form])
        return "".join(kept).strip("._-")


def _bare(name: str) -> str:
    return _BENCHMARK_WORD.sub("", _SUFFIXES.sub("", name)).strip("._-")


def _form(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _benchmark_patterns(folder: Path) -> list[tuple[list[str], str]]:
    """The text between each pattern's wildcards, and its rule. A Snakefile is code, so it is searched and not run."""
    found = []
    for snakefile in (path for name in _SNAKEFILES for path in sorted(folder.glob(name)) if os.path.isfile(path)):
        rule = None
        with suppress(OSError):
            for match in _RULE_OR_BENCHMARK.finditer(snakefile.read_text(errors="replace")):
                if match["pattern"] is None:
                    rule = match["rule"]
                elif rule:
                    found.append((_WILDCARD.split(match["pattern"].removeprefix("./")), rule))
    return found


def _fits(path: str, literals: list[str]) -> bool:
    return re.fullmatch(".+".join(map(re.escape, literals)), path) is not None
