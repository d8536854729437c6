import bz2
import csv
import gzip
import io
import json
import lzma
import os
import re
import shlex
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpuflow.cli import importing, main
from gpuflow.errors import InputError
from gpuflow.formats import tables
from gpuflow.store import StoreWriter, compact, read, recent_attempts
from gpuflow.store.conversion import to_batch, to_table
from gpuflow.tasks import task
from tests import clusters
from tests.formats.profiles.exports import NCU, NVPROF
from tests.formats.traces.samples import EVERY_TRACE, NEXTFLOW_HUMAN, NEXTFLOW_RAW, PLAIN, SNAKEMAKE, TABLES, WFFORMAT

STORE = "gpuflow-store"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def gpuflow(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def save(data, name="trace.txt"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return name


def imported(*arguments):
    result = gpuflow("import", *arguments)
    assert result.exit_code == 0, result.output
    return result.output


def sealed():
    return pd.read_parquet(f"{STORE}/v1/attempts")


def resaved(text, delimiter, change=lambda cell: cell, order=1, **dialect):
    output = io.StringIO()
    rows = ([change(cell) for cell in line.split("\t")[::order]] for line in text.splitlines())
    csv.writer(output, delimiter=delimiter, **dialect).writerows(rows)
    return output.getvalue()


def zipped(**members):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return output.getvalue()


def ways_to_save(text):
    header, *lines = text.splitlines(keepends=True)
    return {
        "commas": resaved(text, ","),
        "quotes": resaved(text, ",", quoting=csv.QUOTE_ALL),
        "decimal commas": resaved(text, ";", lambda cell: re.sub(r"^(\d+)\.(?=\d)", r"\1,", cell)),
        "columns reversed": resaved(text, "|", order=-1),
        "rows reversed": header + "".join(reversed(lines)),
        "capitals": header.upper().replace("_", " ") + "".join(lines),
        "title and empty rows": "Peak memory, by run\n\n" + "\n\t\t\n".join([header, *lines, ""]),
        "repeated header": "".join(header + line for line in lines),
        "old Mac": text.replace("\n", "\r"),
        **{name: text.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le", "cp1252")},
        "big-endian with a mark": ("\ufeff" + text).encode("utf-16-be"),
        **{module.__name__: module.compress(text.encode()) for module in (gzip, bz2, lzma)},
        "zstd": pa.compress(text.encode(), "zstd", asbytes=True),
        "zip": zipped(trace=text),
        "parquet": pd.read_csv(io.StringIO(text), sep="\t").to_parquet(),
    }


def test_json_says_what_was_added():
    (first,), (again,) = (json.loads(imported(save(NEXTFLOW_HUMAN), "--json")) for _ in range(2))
    assert (first["source"], first["added"], sum(first["kinds"].values())) == ("nextflow", 4, 4)
    assert {first["run_id"]} == set(sealed()["run_id"])
    assert (again["run_id"], again["added"], again["already_stored"]) == (None, 0, 4)


def test_each_task_becomes_a_sealed_row_of_host_history():
    assert "Added 4 tasks from trace.txt (Nextflow trace)" in imported(save(NEXTFLOW_HUMAN))
    rows = sealed()
    assert list(rows["status"]) == ["ok", "error", "ok", "cancelled"]
    assert set(rows["backend"]) == {"host"} and rows["attempt_id"].is_unique
    assert read(STORE)["peak_method"].to_pylist() == ["imported", None, None, None]
    (run,) = read(STORE, "runs").to_pylist()
    assert (run["source"], {run["run_id"]}) == ("nextflow", set(rows["run_id"]))


@pytest.mark.parametrize("trace", TABLES)
def test_a_file_saved_another_way_gives_the_same_rows_and_adds_nothing(trace, monkeypatch):
    def rows_of(data):
        with monkeypatch.context() as patch:
            patch.setattr(importing, "write_sealed", lambda *_: True)
            (run,) = importing.import_files([Path(save(data))], "no store")
        return sorted(run.rows, key=lambda row: row["attempt_id"])

    expected = rows_of(TABLES[trace])
    imported("trace.txt")
    for way, data in ways_to_save(TABLES[trace]).items():
        assert rows_of(data) == expected, way
        assert "Added nothing" in imported(save(data, "copy.dat")), way
    assert len(read(STORE, "runs")) == 1


@pytest.mark.parametrize("text", [WFFORMAT, PLAIN, NCU["raw.csv"]], ids=["wfformat", "plain", "ncu"])
def test_importing_again_adds_nothing_after_a_compaction(text):
    imported(save(text), save(NEXTFLOW_RAW, "other"), save(NVPROF["trace.txt"], "profile"))
    compact(STORE)
    assert "Added nothing" in imported(save(text.encode("utf-16"), "copy"))


def test_simultaneous_imports_add_the_rows_once():
    path = Path(save(PLAIN))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: importing.import_files([path], STORE), range(4), timeout=60))
    assert (len(sealed()), len(read(STORE, "runs"))) == (3, 1)


def test_a_trace_that_has_grown_adds_only_its_new_tasks():
    imported(save("".join(NEXTFLOW_RAW.splitlines(keepends=True)[:3])))
    assert "already had 2 other tasks" in imported(save(NEXTFLOW_RAW))
    assert len(sealed()) == 4


def test_a_table_without_times_that_has_grown_adds_only_its_new_rows():
    rows = ["a,1", "a,2", "a,1", "a,3", "a,2"]
    for length in (2, 3, 5, 5, 3):
        imported(save("\n".join(["kind,peak_bytes", *rows[:length]])))
    assert sorted(sealed()["peak_bytes"]) == [1, 1, 2, 2, 3]


def test_equal_rows_of_different_tables_are_different_tasks():
    imported(save("kind,peak_bytes\na,1\na,2"))
    imported(save("kind,peak_bytes\na,1\na,3"))
    assert sorted(sealed()["peak_bytes"]) == [1, 1, 2, 3]


def test_only_the_option_makes_history_of_a_gpu():
    imported(save(PLAIN))
    assert {backend for backend, _ in recent_attempts(STORE, per_kind=9).kinds()} == {"host"}
    imported("trace.txt", "--backend", "cuda")
    (row,) = recent_attempts(STORE, per_kind=9).rows("cuda", "fft é")
    assert (row["peak_bytes"], row["peak_is_lower_bound"], row["features"]) == (300000, True, {"n": 3, "mode": "slow"})


def test_files_give_the_features_and_dependencies_of_a_live_task():
    imported(save(WFFORMAT))
    first, second = read(STORE).to_pylist()
    assert second["dependencies"] == [first["attempt_id"]]
    expected = {"input_bytes": 350, "file_bytes": 350, "largest_file_bytes": 250, "file_count": 2}
    assert json.loads(second["features"]) == expected


def test_the_first_live_task_of_the_same_kind_is_predicted_from_an_import():
    table = "kind,n,peak_mb\n" + "".join(f"blur,{n},{n}\n" for n in range(5, 100, 3))
    trace = "process,peak_rss\n" + "MAIN:ALIGN,30 MB\n" * 20
    imported(save(table, "table"), save(trace))
    with clusters.host_client() as client, clusters.attached(client, STORE) as run:
        clusters.results([client.submit(task(kind=kind)(lambda n: n), 40, key=kind) for kind in ("blur", "ALIGN")])
    predicted = {row["kind"]: row["predicted_bytes"] for row in clusters.rows(STORE, run_id=run.id)}
    assert 40e6 <= predicted["blur"] < 70e6
    assert 30 * 2**20 <= predicted["ALIGN"] < 70e6


def test_a_file_whose_name_is_not_utf8():
    name = save(SNAKEMAKE, os.fsdecode(b"caf\xe9.tsv"))
    assert "Added 2 tasks from caf\ufffd.tsv" in imported(name)
    assert set(sealed()["kind"]) == {"caf\ufffd"}
    assert json.loads(imported(name, "--json"))[0]["already_stored"] == 2


def test_secrets_stay_out():
    imported(save("kind,peak_bytes,api_token,source\na,1,hunter2,https://me:hunter2@example.org/x"))
    assert json.loads(sealed()["features"][0]) == {"source": "https://example.org/x"}
    imported(save("kind,peak_bytes,password,label,error\nb,1,made-up,made-up,made-up was refused"))
    assert "made-up" not in repr(read(STORE).to_pylist())


def test_benchmark_files_are_one_run_and_a_wrong_guess_of_the_rule_can_be_put_right():
    paths = [save(SNAKEMAKE, f"benchmarks/align/{sample}.tsv") for sample in "ab"]
    assert "--kind RULE" in imported(*paths)
    assert "Added nothing" in imported(paths[1], "--kind", "align")
    assert (list(sealed()["kind"]), len(read(STORE, "runs"))) == (["align"] * 4, 1)
    assert "Removed the 2 tasks that an earlier import stored as align" in imported(paths[0], "--kind", "bwa")
    assert sorted(sealed()["kind"]) == ["align", "align", "bwa", "bwa"]


@pytest.mark.parametrize("text", [SNAKEMAKE, "n,peak_bytes\n1,5\n2,6\n"], ids=["snakemake", "plain"])
def test_only_the_latest_kind_of_a_file_is_in_force(text):
    imported(save(text, "twin"), "--kind", "twin")
    for step, kind in enumerate("ababb"):
        imported(save(text), "--kind", kind)
        assert sorted(sealed()["kind"]) == [kind, kind, "twin", "twin"]
        assert sorted(recent_attempts(STORE).kinds()) == [("host", kind), ("host", "twin")]
        assert set(read(STORE, "runs")["run_id"].to_pylist()) == set(sealed()["run_id"])
        if step == 1:
            compact(STORE)
    os.rename("trace.txt", "moved")
    imported("moved", "--kind", "c")
    assert sorted(sealed()["kind"]) == ["c", "c", "twin", "twin"]


def test_a_kind_is_put_right_once_no_run_is_writing():
    imported(save(SNAKEMAKE), "--kind", "a")
    writer = StoreWriter(STORE)
    try:
        writer.append("events", {"run_id": "live", "event": "warning"})
        writer.flush()
        result = gpuflow("import", "trace.txt", "--kind", "b")
    finally:
        writer.close()
    assert result.exit_code == 1 and "still in force" in result.output
    imported("trace.txt", "--kind", "b")
    assert list(sealed()["kind"]) == ["b", "b"]


@pytest.mark.parametrize("text", [NEXTFLOW_RAW, SNAKEMAKE, WFFORMAT, "kind,max_rss_mb\na,1"], ids=range(4))
def test_ram_never_becomes_a_gpu_s_history(text):
    assert "Only RAM was measured" in imported(save(text), "--backend", "cuda")
    assert set(sealed()["backend"]) == {"host"}


@pytest.mark.parametrize(
    ("heading", "cell", "is_lower_bound"),
    [("peak_gpu_mem", "2 GB", False), ("max_gpu_memory_mib", "2048", False), ("avg_gpu_mem", 2**31, True)],
)
def test_a_nextflow_trace_s_gpu_columns(heading, cell, is_lower_bound):
    save(f"process,peak_rss,gpu_mem,%gpu_mem,{heading}\nfold,1 GB,80 GB,2.5%,{cell}\nplot,1 MB,-,-,-\n")
    assert "--backend cuda adds the GPU memory of 1 task" in imported("trace.txt", "--store", "other")
    imported("trace.txt", "--backend", "cuda")
    columns = ["backend", "peak_bytes", "peak_is_lower_bound", "host_peak_bytes"]
    assert [list(row.values()) for row in read(STORE, columns=columns).to_pylist()] == [
        ["cuda", 2**31, is_lower_bound, 2**30],
        ["host", 2**20, False, None],
    ]


def test_what_snakemake_really_writes():
    save("x" * 1000, "in.txt")
    rule = """
rule {name}:
    input: "in.txt"
    output: touch("{name}.{{n}}")
    params: k=31
    benchmark: "{{n}}.{name}"
    shell: "sleep 0.2"
"""
    save(rule.format(name="tsv").replace('"tsv.', '"out.') + rule.format(name="jsonl"), "Snakefile")
    command = [sys.executable, "-m", "snakemake", "-c2", "--benchmark-extended", "out.5", "jsonl.5"]
    subprocess.run(command, check=True, capture_output=True, timeout=150)
    imported("5.tsv", "5.jsonl")
    rows = read(STORE).to_pylist()
    assert [row["kind"] for row in rows] == ["tsv", "jsonl"]
    for row in rows:
        assert row["duration_s"] > 0
        assert json.loads(row["features"]).items() >= {"n": 5, "k": 31, "input_bytes": 1000}.items()


@pytest.mark.parametrize(
    "text", [NCU["summary.csv"], NCU["raw.txt"], NVPROF["trace.txt"]], ids=["csv", "raw", "nvprof"]
)
def test_a_profile_s_kernels_are_shown(text):
    assert "Added 1 kernel" in imported(save(gzip.compress(text.encode("utf-16"))))
    assert re.search(r"blur.* 2 +2.5 ms", gpuflow("kernels").output)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "it is empty"),
        ("".encode("utf-8-sig"), "it is empty"),
        ("Dear reader,\nthis is no trace.", "it is not a Nextflow trace"),
        ('{"name": "package"}', "it is not a Nextflow trace"),
        (bytes(range(256)), "it is not a Nextflow trace"),
        ("kind,peak_bytes\n", "lists no tasks"),
        ("n,peak_bytes\n1,2", "give --kind NAME"),
        ("kind,peak_bytes,backend\na,1,cuda", "give --backend cuda"),
        (NCU["raw.csv"] + NEXTFLOW_RAW, "both a profile of kernels and a table of tasks"),
        (PLAIN + NVPROF["summary.txt"], "both a profile of kernels and a table of tasks"),
        (b"NVR\0\2\0\0\0", "ncu --import FILE"),
        (b"SQLite format 3\0\x10", "nvprof --import-profile FILE"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-12], "cannot unpack it"),
        (zipped(a=PLAIN)[:-30], "ZIP archive is cut short"),
        (pa.compress(PLAIN.encode(), "zstd", asbytes=True)[:-5], "cannot unpack it"),
        (zipped(a="", b=""), "holds 2 files"),
        (zipped(**{"xl/workbook.xml": ""}), "save it as CSV"),
    ],
    ids=range(17),
)
def test_a_bad_file_is_refused_in_one_line_and_nothing_is_written(data, message):
    result = gpuflow("import", save(PLAIN, "good"), save(data, "bad"))
    assert (result.exit_code, result.output.count("\n")) == (1, 1)
    assert "cannot import 'bad'" in result.output and message in result.output
    assert not os.path.exists(STORE)


def test_a_wrong_path_is_refused_in_one_line():
    for arguments, cause in (
        (["none"], "No such file"),
        (["."], "is a folder"),
        ([save(PLAIN), "--store", "trace.txt/store"], "Not a directory"),
    ):
        result = gpuflow("import", *arguments)
        assert (result.exit_code, result.output.count("\n")) == (1, 1) and cause in result.output


def test_the_limits(monkeypatch):
    with open("huge", "wb") as file:
        file.truncate(10**11)
    assert "limit of 200 MB" in gpuflow("import", "huge").output
    parquet = pd.DataFrame({"kind": ["a" * 100] * 3000, "peak_bytes": 1}).to_parquet()
    monkeypatch.setattr(tables, "MAX_BYTES", 100_000)
    for data in (gzip.compress(bytes(10**6)), parquet):
        assert "limit of 100 kB" in gpuflow("import", save(data)).output
    monkeypatch.setattr(tables, "MAX_TASKS", 1)
    for data in (PLAIN, WFFORMAT, parquet):
        assert "limit of 1 tasks" in gpuflow("import", save(data)).output


def test_the_manual_s_example():
    manual = (Path(__file__).parents[2] / "docs/reference/formats.md").read_text()
    table, command = re.search(r"```csv\n(.*?)```\s*```sh\ngpuflow import (.*?)\n", manual, re.DOTALL).groups()
    save(table, shlex.split(command)[0])
    imported(*shlex.split(command))
    rows = recent_attempts(STORE, per_kind=9).rows("cuda", "train")
    assert [(row["features"]["batch_size"], row["peak_bytes"]) for row in rows[:2]] == [(32, 2.1e9), (64, 3.9e9)]


_PIECES = ['"', ",", "\t", "\n", " ", "0", "-", ".", "9" * 400, "e400", "\0", "²", "٣", "nan", "null", "[]", "{}", ""]
_SEEDS = [
    *(text.encode() for text in EVERY_TRACE.values()),
    ways_to_save(PLAIN)["parquet"],
    b'kind;peak_mb;ended_at;features;usage\na;1,5;20/06/2024 23:00;{"n": 1};[{"t_s": 0, "bytes": 5}]\n',
    b'{"kind": "a", "peak_bytes": 5, "ended_at": 1718924400, "n": [1, 2], "t_s": [0], "used_bytes": [1]}',
]
_FILLINGS = st.sampled_from([piece.encode() for piece in [*_PIECES, "\\ud800"]]) | st.binary(max_size=3)


@settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 200)),
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.sampled_from(_SEEDS), st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 8), _FILLINGS), max_size=4))
def test_a_damaged_trace_is_read_or_refused_in_one_line(monkeypatch, data, edits):
    monkeypatch.setattr(importing, "write_sealed", lambda *_: True)
    for position, length, filling in edits:
        start = position % len(data)
        data = data[:start] + filling + data[start + length :]
    try:
        (run,) = importing.import_files([Path(save(data))], STORE)
    except InputError as error:
        assert "\n" not in str(error)
    else:
        ids = to_table("attempts", [to_batch("attempts", run.rows, pytest.fail)])["attempt_id"]
        assert len(ids.unique()) == len(run.rows) > 0
