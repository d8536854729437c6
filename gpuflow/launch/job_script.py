"""What a Slurm job is to run, and which file is its code."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from gpuflow.cluster.provenance import run_row
from gpuflow.launch.script import load_script
from gpuflow.records import Row

_INTERPRETER = re.compile(r"(python|pypy)[\d.]*|(ba|da|z|k|c|tc)?sh|Rscript|julia|perl")
#: Options, profiles and default places all have a say in which Snakefile is meant, so Snakemake itself is asked.
_ASK_SNAKEMAKE = """
import snakemake, snakemake.api, snakemake.cli, sys
snakefile = snakemake.api.resolve_snakefile(snakemake.cli.parse_args(sys.argv[1:])[1].snakefile)
print(f"\\0{snakemake.__version__}\\0{snakefile}", end="")
"""
#: Importing from a parallel file system can take most of this.
_ASK_TIMEOUT_S = 120


@dataclass(frozen=True)
class JobScript:
    """It gets a process of its own, so that it can be stopped whatever it is doing."""

    argv: tuple[str, ...]
    name: str
    #: None for a program.
    script: str | None

    @classmethod
    def of(cls, script: str, arguments: Sequence[str], name: str | None = None) -> Self:
        name = name or os.path.basename(script).removesuffix(".py")
        if not script.endswith(".py") and shutil.which(script):
            return cls((script, *arguments), name, None)
        load_script(script)
        return cls((sys.executable, "-m", "gpuflow", "run", "--", script, *arguments), name, os.path.abspath(script))

    def run_row(self) -> Row:
        """Its code is the user's script or Snakefile, and not the program that reads it."""
        if self.script:
            return run_row(self.name, self.script)
        program, *arguments = self.argv
        files = filter(os.path.isfile, arguments if _INTERPRETER.fullmatch(os.path.basename(program)) else ())
        code = next(files, None) or shutil.which(program)
        # It may follow `python -m`, or a wrapper such as `env` or `time`.
        for at, word in enumerate(self.argv):
            if os.path.basename(word) == "snakemake" and (answer := _ask_snakemake(self.argv[at + 1 :])):
                row = run_row(self.name, answer[1])
                return {**row, "versions": {**row["versions"], "snakemake": answer[0]}}
        return run_row(self.name, code)


def _ask_snakemake(arguments: Sequence[str]) -> list[str]:
    """Its version and the Snakefile. Nothing if it refuses the arguments, which it will then tell the user itself."""
    with suppress(OSError, subprocess.SubprocessError):
        argv = [sys.executable, "-P", "-c", _ASK_SNAKEMAKE, *arguments]
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ASK_TIMEOUT_S, check=True)
        return os.fsdecode(done.stdout).split("\0")[1:]
    return []
