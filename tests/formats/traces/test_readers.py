import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuflow.errors import InputError
from gpuflow.formats import files
from tests.formats.traces import samples


def rows(text):
    return [task.row for task in files.read(text if isinstance(text, bytes) else text.encode()).tasks]


def column(text, name):
    return [row[name] for row in rows(text)]


@pytest.mark.parametrize("text", [samples.NEXTFLOW_HUMAN, samples.NEXTFLOW_RAW], ids=["human", "raw"])
def test_nextflow_in_either_unit(text):
    assert [(row["kind"], row["status"], row["error"], row["peak_bytes"], row["duration_s"]) for row in rows(text)] == [
        ("MAIN:ALIGN", "ok", None, 3 * 2**29, 62),
        ("MAIN:ALIGN", "error", "exit code 137", None, 0.981),
        ("SORT", "ok", None, None, 2.5),
        ("SORT", "cancelled", None, None, None),
    ]
    first = rows(text)[0]
    assert [first[name] - 1718924400.25 for name in ("ready_at", "started_at", "ended_at")] == [0, 3661, 3723]
    assert (first["input_bytes"], first["extra"]["read_bytes"]) == (None, 3072)


def test_snakemake_counts_in_mebibytes():
    assert column(samples.SNAKEMAKE, "peak_bytes") == [1234.5 * 2**20, None]
    assert column(samples.SNAKEMAKE, "duration_s") == [12.35, 0.01]


def test_snakemake_s_extended_columns_in_tsv_and_in_json_lines():
    record = {"s": 2.5, "max_rss": 100.0, "rule_name": "align", "input_size_mb": {"a.fq": 1.5}}
    record |= {"wildcards": {"k": "31"}, "params": {"k": 2, "f": None}}
    (row,) = rows(samples.SNAKEMAKE_EXTENDED)
    assert rows(f"{json.dumps(record)}\n" * 2) == [row, row]
    assert (row["kind"], row["features"]) == ("align", {"k": "31", "params.k": 2, "f": None})
    assert row["input_files"] == [{"path": "a.fq", "size": 3 * 2**19, "mtime": None}]


def test_an_old_nextflow_trace_with_each_field_in_both_units():
    head, human, raw = "realtime\tpeak_rss", "1m 2s\t1.5 GB", "62400\t1610612000"
    for cells in (f"{human}\t{raw}", f"{raw}\t{human}"):
        (row,) = rows(f"name\t{head}\t{head}\nalign (1)\t{cells}\n")
        assert (row["peak_bytes"], row["duration_s"]) == (1610612000, 62.4)
    with pytest.raises(InputError, match="two columns are named"):
        rows(f"name\t{head}\t{head}\nalign (1)\t{raw}\t1\t2\n")


def test_nextflow_s_last_rss_is_a_lower_bound_where_there_is_no_peak():
    found = rows("name,realtime,rss,peak_rss\na,1s,1 MB,-\na,1s,1 MB,2 MB\n")
    assert [(row["peak_bytes"], row["peak_is_lower_bound"]) for row in found] == [(2**20, True), (2**21, False)]


@pytest.mark.parametrize("text", [samples.WFFORMAT, samples.WFFORMAT_OLD], ids=["1.5", "1.2"])
def test_wfformat_of_either_layout(text):
    assert [(row["kind"], row["peak_bytes"], row["duration_s"], row["energy_j"]) for row in rows(text)] == [
        ("project", 14000, 1.5, 3600),
        ("add", None, 2, None),
    ]
    assert [file["size"] for file in rows(text)[1]["input_files"]] == [100, 250]
    assert [task.parents for task in files.read(text.encode()).tasks] == [[], [0]]


def test_a_plain_table_s_other_columns_are_features():
    assert column(samples.PLAIN, "features")[2] == {"n": 3, "mode": "slow"}
    assert column("kind,peak_bytes,N,seq,Unnamed: 0\na,1,2,3,4", "features") == [{"N": 2}]


def test_a_long_series_in_parquet_keeps_its_maxima():
    used = [5] * 500
    used[123] = 900
    file = io.BytesIO()
    pq.write_table(pa.table({"kind": ["a"], "peak_bytes": [900], "t_s": [[*range(500)]], "used_bytes": [used]}), file)
    (usage,) = column(file.getvalue(), "usage")
    assert len(usage) == 64
    assert [point for point in usage if point["t_s"] <= 123][-1]["bytes"] == 900


@pytest.mark.parametrize(
    ("heading", "cells", "expected"),
    [
        ("peak_bytes", ["1,234", "1,234,567", "2e3", "12.0"], [1234, 1234567, 2000, 12]),
        ("peak_bytes", ["1.234", "512"], [1234, 512]),
        ("peak_bytes", ["2.500E+03", "512"], [2500, 512]),
        ("peak_bytes", ["1\u00a0234", "1'234"], [1234, 1234]),
        ("peak", ["200MB", "1.5 GiB", "n/a"], [200_000_000, 3 * 2**29, None]),
        ("Peak memory (MiB)", ["2", "0,5"], [2**21, 2**19]),
        ("peak_mb", ["1,234", "0,5"], [1_234_000, 500_000]),
        ("peak_mb", ["1,234", "0.5"], [1_234_000_000, 500_000]),
        ("peak_mb", ["1.234", "0,5"], [1_234_000_000, 500_000]),
    ],
)
def test_a_number_is_read_by_what_the_others_show(heading, cells, expected):
    assert column(f"kind;{heading}\n" + "".join(f"a;{cell}\n" for cell in cells), "peak_bytes") == expected


@pytest.mark.parametrize("cell", ["3723", "1:02:03", "1h 2m 3s", "62.05 min", "0-01:02:03"])
def test_durations(cell):
    assert column(f"kind,peak_bytes,duration_s\na,1,{cell}", "duration_s") == [3723]


@pytest.mark.parametrize(
    "cell", ["2024-06-20T23:00:00Z", "2024-06-21 01:00+02:00", "20/06/2024 23:00", "6/20/24 11:00 PM", "1718924400"]
)
def test_times(cell):
    assert column(f"kind,peak_bytes,ended_at\na,1,{cell}", "ended_at") == [1718924400]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kind;peak_mb\na;1,234", "line 2 has '1,234' for 'peak_mb', which is ambiguous"),
        ("kind;peak_mb\na;1.234", "ambiguous; write it as 1234 or as 1.2340"),
        ("kind,peak\na,12", "has no unit"),
        ("kind,peak_bytes\na,-1", "negative"),
        ("kind,peak_bytes\na,1e40", "too large"),
        ("kind,peak_bytes\na,3 apples", "unit is unknown"),
        ("Title\n\nkind,peak_bytes\na,1\nb,#DIV/0!", "line 5 .* not a number"),
        ("kind,peak_bytes\na,1,5", "line 2 has 3 columns and the header has 2"),
        ("process,peak_rss,%cpu\n,-,%\na,1,2", "line 2 gives units"),
        ("kind,peak_bytes\n,MB\na,1", "line 2 gives units"),
        ("kind,peak_bytes\na,1\nTotal,1", "line 3 may be a task or a sum"),
        ("kind,peak_bytes,Peak Bytes\na,1,2", "two columns are named"),
        ("kind,peak_mb,peak_gb\na,1,2", "give the same quantity"),
        ("kind,peak_bytes,status\na,1,fine", "none of ok, restarted"),
        ("kind,peak_bytes,ended_at\na,1,03/04/2024", "day and month could be either way round"),
        ("kind,peak_bytes,ended_at\na,1,48:38.2", "not a date and time"),
        ("kind,peak_bytes,ended_at\na,1,20240620234838", "not a date and time"),
        ("kind,peak_bytes,ended_at\na,1,202406202348", "not a date and time"),
        ("kind,peak_bytes,features\na,1,[1]", "not a JSON object"),
        ("process,peak_rss,peak_bytes\na,1,2", "a Nextflow trace and of a plain table"),
        (samples.NEXTFLOW_RAW[:-20], "line 5 .* cut short"),
        (samples.WFFORMAT[:-20], r"line \d+ is not valid JSON"),
        (samples.WFFORMAT.replace("14000", "-1"), "in task 'project_ID01', 'memoryInBytes' is '-1', which is negative"),
        (samples.WFFORMAT.replace('"execution"', '"other"'), "records no execution"),
        ('{"a":' * 100_000, "nested too deeply"),
        ("PAR1 and no more", "Parquet file is damaged"),
    ],
    ids=lambda value: value if len(value) < 60 and "\n" not in value else "",
)
def test_what_is_wrong_or_ambiguous_is_named(text, message):
    with pytest.raises(InputError, match=message):
        rows(text)
