import json
import os

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuflow.errors import InputError
from gpuflow.formats.profiles import is_profile, read_profile
from gpuflow.records import KERNELS
from tests.formats.profiles.exports import EVERY_EXPORT, NCU, NVPROF


@pytest.mark.parametrize(
    "text",
    [
        "",
        "task_id\thash\tname\tstatus\tduration\trealtime\tpeak_rss\n1\tab/12\tALIGN (1)\tCOMPLETED\t3s\t2s\t1 MB\n",
        "kind,peak_bytes,duration_s\nblur,1000,0.5\n",
        "Kernel Name,Duration,Device\nblur,3,0\n",
        "Name,Time,Calls,Avg\nblur,3,2,1.5\n",
        '{"workflow": {"tasks": []}}',
        "Lambda functions, Invocations 3\n",
    ],
)
def test_other_files_are_not_profiles(text):
    assert not is_profile(text)
    with pytest.raises(InputError, match="found no kernels"):
        read_profile(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("==PROF== Connected\n==ERROR== ERR_NVGPUCTRPERM - no permission\n", "line 2 says .*ERR_NVGPUCTRPERM"),
        ("==9== Profiling result:\nNo kernels were profiled.\n", "No kernels were profiled"),
        (NCU["details.csv"].partition("1,300,000")[0] + "1,30", "line 16 .* cut short"),
        (NCU["raw.csv"][:-20], "line 6 .* cut short"),
        (NVPROF["trace.csv"][:-20], "line 7 .* cut short"),
        (NVPROF["trace.txt"].rpartition("512B")[0], "line 6 .* cut short"),
        (NCU["details.csv"].replace("1,300,000", "-5"), "line 16 .*'-5', which is negative"),
        (NCU["details.txt"].replace("1,300,000", "1,3x0"), "'1,3x0', which is not a number"),
        (NCU["details.csv"].replace("1,300,000", "1e999"), "too large"),
        (NCU["details.csv"].replace('"ns"', '"fortnight"'), "unknown unit 'fortnight'"),
        (NCU["details.csv"].replace("Metric Unit", "Remark"), "no column named Metric Unit"),
        (NCU["details.csv"].replace("62.50", "62,50", 1), "mixes decimal marks"),
        (NVPROF["summary.csv"].replace(",%,ms,,us,us,us,\n", ""), "time with no unit"),
        (NVPROF["summary.csv"].replace(",2,", ",0,"), "no launches"),
    ],
    ids=lambda value: value if len(value) < 50 and value.isprintable() else "",
)
def test_a_useless_profile_is_refused_with_the_cause(text, message):
    assert is_profile(text)
    with pytest.raises(InputError, match=message):
        read_profile(text)


_DAMAGE = st.sampled_from(['"', ",", "\n", " ", "  ", "(", "0", "-", ".", "9" * 25, "e400", "\0", "²", "nan", "%", ""])


@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 150)), deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(list(EVERY_EXPORT)),
    st.lists(st.tuples(st.integers(0, 6000), st.integers(0, 12), _DAMAGE | st.text(max_size=3)), max_size=8),
)
def test_a_damaged_profile_is_read_or_refused_in_one_line(layout, edits):
    text = EVERY_EXPORT[layout]
    for position, length, replacement in edits:
        start = position % len(text)
        text = text[:start] + replacement + text[start + length :]
    is_profile(text)
    try:
        rows = read_profile(text)
    except InputError as error:
        assert "\n" not in str(error)
        return
    for row in rows:
        assert row["name"] and row["launches"] >= 1
        row |= {name: json.dumps(row[name], allow_nan=False) for name in ("counters", "extra")}
    assert pa.Table.from_pylist(rows, KERNELS).num_rows == len(rows) > 0
