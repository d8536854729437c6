"""The executor against Snakemake's local one, file for file, on a workflow with every directive that reaches either.

    python -m benchmarks.snakemake_parity [SNAKEMAKE_ARGUMENT...]

Three rules run only where their tools are: `conda`, which fetches jq from conda-forge; rsync with
snakemake-storage-plugin-fs; and papermill with ipykernel. The exit code is 1 if anything differs.
"""

import os
import shutil
import stat
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

_WORKFLOW = Path(__file__).with_name("snakemake_directives")
_EXECUTORS = {"local": [], "gpuflow": ["--executor", "gpuflow", "--jobs", "8"]}
#: Each is a run's targets, and its right exit code. Snakemake loses a job that it retries while a checkpoint ends.
_RUNS = ((["all"], 0), (["retried"], 0), (["broken", "empty", "spoil", "--keep-going"], 1))
_NOT_RESULTS = {".snakemake", "gpuflow-store", "__pycache__"}
_TIMEOUT_S = 1200


def _tools() -> dict[str, bool]:
    return {
        "conda": bool(shutil.which("conda")),
        "storage": bool(shutil.which("rsync") and find_spec("snakemake_storage_plugin_fs")),
        "notebook": bool(shutil.which("papermill") and find_spec("ipykernel")),
    }


def _run(folder: Path, arguments: list[str]) -> list[int]:
    shutil.copytree(_WORKFLOW, folder)
    for name in ("results", "cache"):
        (folder / name).mkdir()
    for name in ("totals.txt", "diary.txt"):
        (folder / "results" / name).write_text("from before\n")
    config = [f"{tool}={is_there}" for tool, is_there in _tools().items()]
    common = ["--cores", "2", "--resources", "mem_mb=2000", "licences=1", "--configfile", "more.yaml", "--cache"]
    common += ["--forceall", "--config", "text=two words", *config]
    if _tools()["conda"]:
        common += ["--sdm", "conda", "--conda-prefix", str(folder.parent / "conda")]
    env = {**os.environ, "DECLARED": "a b", "UNDECLARED": "c", "SNAKEMAKE_OUTPUT_CACHE": str(folder / "cache")}
    with folder.with_suffix(".log").open("w") as log:
        return [
            subprocess.run(
                [sys.executable, "-m", "snakemake", *targets, *common, *arguments],
                cwd=folder,
                env=env,
                stdout=log,
                stderr=subprocess.STDOUT,
                timeout=_TIMEOUT_S,
            ).returncode
            for targets, _ in _RUNS
        ]


def _files(folder: Path) -> dict[str, object]:
    """Each one's type, permissions and contents. Of a benchmark's timings, only their number."""
    files: dict[str, object] = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if _NOT_RESULTS.isdisjoint(name.parts):
            contents = path.read_bytes() if path.is_file() else b""
            mode = stat.filemode(path.lstat().st_mode)
            files[str(name)] = (mode, contents.count(b"\n") if "benchmarks" in name.parts else contents)
    return files


def main() -> int:
    root = Path(tempfile.mkdtemp(prefix="snakemake-parity-"))
    faults = []
    for name, arguments in _EXECUTORS.items():
        if (codes := _run(root / name, [*arguments, *sys.argv[1:]])) != [code for _, code in _RUNS]:
            faults.append(f"{name} exited with {codes}")
    local, ours = (_files(root / name) for name in _EXECUTORS)
    for name in sorted(local.keys() | ours.keys()):
        if local.get(name) != ours.get(name):
            faults.append(f"{name}: local {local.get(name)}, gpuflow {ours.get(name)}")
    left_out = ", ".join(tool for tool, is_there in _tools().items() if not is_there) or "nothing"
    print(*faults, f"{len(local)} files and folders, {len(faults)} differences. Left out: {left_out}.", sep="\n")
    if faults:
        print(f"Both runs and their logs are in {root}")
    else:
        shutil.rmtree(root)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
