"""Run the tests and benchmarks that need a GPU, with no network. Name parts or single steps; the default is all.

Each step's outcome and figures go to benchmarks/results/CARD.json. The output folder gets a copy of that file, the
log, and the store that the steps recorded.
"""

import argparse
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.gpu import ROOT, results
from benchmarks.gpu.parts import PARTS, PREPARATION_S, Step, limit_s
from benchmarks.gpu.preparation import NotReady, prepare
from benchmarks.gpu.running import Show, run

_FAILURES_NAMED = 15


def run_step(step: Step, seconds: float, environment: Mapping[str, str], scratch: Path, show: Show) -> dict[str, Any]:
    figures = scratch / "figures.json"
    figures.write_text("")
    words = [{"FIGURES": str(figures), "SECONDS": f"{seconds:.0f}"}.get(word, word) for word in step.command.split()]
    variables = dict(environment)
    if words[0] == "gpuflow":
        variables["DASK_GPUFLOW__STORE"] = str(scratch / "store")
    show(f"\n$ python -m {' '.join(words)}\n".encode())
    measured_at, began_s = datetime.now(UTC).isoformat(timespec="seconds"), time.monotonic()
    with figures.open("ab") as printed:
        stdout = printed if "--json" in words else None
        outcome = run([sys.executable, "-m", *words], seconds, show, environment=variables, cwd=ROOT, stdout=stdout)
    if stdout:
        show(figures.read_bytes())
    result = {"outcome": outcome, "seconds": round(time.monotonic() - began_s, 1), "measured_at": measured_at}
    with suppress(ValueError):
        result["figures"] = json.loads(figures.read_text().replace(f"{scratch}/", "").replace(f"{ROOT}/", ""))
    return result


def run_parts(names: Sequence[str], folder: Path, scratch: Path, show: Show) -> dict[str, dict[str, Any]]:
    began_s = time.monotonic()
    environment, card = prepare(PREPARATION_S, show)
    context, is_fake = {"driver": card.pop("driver"), "commit": _commit()}, results.is_fake(card)
    done: dict[str, dict[str, Any]] = {}
    for part, steps in PARTS.items():
        deadline_s = began_s + PREPARATION_S
        for name, step in steps.items():
            deadline_s += step.limit_s
            if part not in names and name not in names:
                continue
            done[name] = {**context, **run_step(step, deadline_s - time.monotonic(), environment, scratch, show)}
            found = {"card": card, "is_fake": is_fake, "steps": done}
            if not is_fake:
                found = json.loads(results.add(found, results.COMMITTED).read_text())
            results.add(found, folder)
            if (scratch / "store").exists():
                shutil.make_archive(str(folder / "store"), "gztar", scratch, "store")
        if done.keys() & steps.keys():
            began_s = time.monotonic()
    return done


def _commit() -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL, timeout=2).strip()
    return None


def _summary(done: Mapping[str, Mapping[str, Any]]) -> str:
    lines = [""]
    for name, result in done.items():
        lines.append(f"{name:<14}{result['outcome']:<11}{result['seconds']:>6.1f} s")
        if isinstance(tests := result.get("figures"), dict) and "passed_in_s" in tests:
            counts = f"{len(tests['passed_in_s'])} of {tests['selected']} passed, {len(tests['skipped'])} skipped"
            lines[-1] += f"   {counts}, {len(tests['not_imported'])} modules not imported"
            lines += [f"  {test}: {cause}" for test, cause in tests["failed"].items()][:_FAILURES_NAMED]
            lines += [f"  {tests['interrupted']}: interrupted"] if tests["interrupted"] else []
    return "\n".join([*lines, ""])


def _parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {part}, at most {limit_s(part)} s: {', '.join(steps)}" for part, steps in PARTS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=__doc__,
        epilog=f"parts and their steps:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="a part or a step")
    parser.add_argument("-o", dest="folder", type=Path, default=ROOT / "build" / "gpu-results", help="output folder")
    parser.add_argument("--merge", nargs="+", type=Path, metavar="FILE", help="only add these files from other runs")
    options = parser.parse_args()
    if unknown := set(options.names).difference(PARTS, *PARTS.values()):
        parser.error(f"there is no part or step {min(unknown)!r}; they are\n{listing}")
    if options.folder.resolve() == results.COMMITTED.resolve():
        parser.error("the output folder also gets logs, so it cannot be benchmarks/results")
    return options


def _merge(files: Sequence[Path]) -> None:
    for file in files:
        try:
            print(results.add(json.loads(file.read_text()), results.COMMITTED))
        except (OSError, ValueError) as error:
            sys.exit(f"Error: cannot merge {file}: {error}")
        except (KeyError, TypeError):
            sys.exit(f"Error: {file} holds no results of this command")


def main() -> None:
    options = _parse_arguments()
    if options.merge:
        _merge(options.merge)
        return
    # A step has a session of its own, so only leaving in good order ends it.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, (options.folder / "log.txt").open("ab", buffering=0) as log:

        def show(printed: bytes) -> None:
            log.write(printed)
            sys.stdout.buffer.write(printed)
            sys.stdout.flush()

        try:
            done = run_parts(options.names or list(PARTS), options.folder, Path(scratch), show)
        except (NotReady, ValueError) as error:
            sys.exit(f"Error: {error}")
        show(_summary(done).encode())
    sys.exit(any(result["outcome"] != "ok" for result in done.values()))


if __name__ == "__main__":
    main()
