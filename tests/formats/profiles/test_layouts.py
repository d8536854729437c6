import csv
import io
import math
import re
import textwrap

import pytest

from gpuflow.formats import files
from gpuflow.formats.profiles import is_profile, read_profile
from gpuflow.records import KERNELS
from tests.formats.profiles.exports import BLUR, EVERY_EXPORT, NCU, NVPROF


@pytest.mark.parametrize("layout", NCU)
def test_every_layout_of_ncu_gives_the_same_kernel(layout):
    (row,) = read_profile(NCU[layout])
    assert (row["name"], row["method"], row["launches"], row["duration_s"]) == (BLUR, "ncu", 2, 0.0025)
    assert (row["registers"], row["shared_memory_bytes"], row["theoretical_occupancy"]) == (40, 3000, 0.75)
    has_dimensions = "20" not in layout
    assert (row["grid"], row["block"]) == (([64, 32, 1], [16, 16, 1]) if has_dimensions else ([2048], [256]))
    assert row["extra"].get("compute_capability") == ("8.0" if has_dimensions else None)
    assert row["counters"] == {
        "achieved_occupancy": 0.5,
        "dram_bytes_per_s": 250e9,
        "dram_utilisation": 0.6,
        "memory_utilisation": 0.625,
        "sm_utilisation": 0.125,
        "warp_efficiency": 0.75,
    }


@pytest.mark.parametrize("layout", ["raw.csv", "raw.txt", "summary-2021.txt"])
def test_the_raw_page_names_the_device(layout):
    assert read_profile(NCU[layout])[0]["extra"]["device_name"] == "NVIDIA A100 80GB PCIe"


@pytest.mark.parametrize("layout", NVPROF)
def test_every_layout_of_nvprof_gives_what_it_has_and_no_more(layout):
    (row,) = read_profile(NVPROF[layout])
    assert (row["name"], row["method"], row["launches"]) == (BLUR, "nvprof", 2)
    assert row["duration_s"] == (None if "metrics" in layout else 0.0025)
    resources = [row[name] for name in ("grid", "block", "registers", "shared_memory_bytes")]
    assert resources == ([[64, 32, 1], [16, 16, 1], 40, 2560] if "trace" in layout else [None] * 4)
    assert row["extra"] == ({} if "summary" in layout else {"device_name": "Tesla T4"})
    measured = {
        "achieved_occupancy": 0.5,
        "dram_bytes_per_s": 2 * 2**30,
        "dram_utilisation": 0.6,
        "warp_efficiency": 0.75,
        "warps": 16384,
    }
    assert row["counters"] == (measured if "metrics" in layout else {})


@pytest.mark.parametrize("layout", EVERY_EXPORT)
def test_an_export_is_recognised_without_its_banner_and_fits_the_table(layout):
    text = re.sub(r"==(PROF==|9== NVPROF|9== Profiling).*\n", "", EVERY_EXPORT[layout])
    assert is_profile(text)
    assert read_profile(text)[0].keys() <= set(KERNELS.names)


def _with_decimal_commas(text):
    return re.sub(r'(?<=[" ])\d[\d,]*[.,]\d+(?=["\s])', lambda number: number[0].translate({44: 46, 46: 44}), text)


@pytest.mark.parametrize("layout", [name for name in NCU if name != "summary-per-gpu.txt"])
@pytest.mark.parametrize("separator", [".", " ", "\u202f", "'"])
def test_a_locale_changes_nothing(layout, separator):
    localised = re.sub(r"(?<=\d)\.(?=\d{3}\b)", separator, _with_decimal_commas(NCU[layout]))
    assert read_profile(localised) == read_profile(NCU[layout])


@pytest.mark.parametrize("layout", EVERY_EXPORT)
def test_windows_and_terminals_change_nothing(layout):
    text = EVERY_EXPORT[layout]
    assert read_profile("\ufeff" + text.replace("\n", "\x1b[0m\r\n\r\n")) == read_profile(text)


@pytest.mark.parametrize("delimiter", [";", "\t", "|"])
@pytest.mark.parametrize("layout", ["details.csv", "raw.csv", "summary.csv"])
def test_a_spreadsheet_s_delimiter_changes_nothing(layout, delimiter):
    resaved = NCU[layout].replace('","', f'"{delimiter}"').replace('",\n', '"\n')
    assert read_profile(resaved) == read_profile(NCU[layout])


@pytest.mark.parametrize("printed", ["2,048", "2.048"])
def test_three_digits_after_a_mark_are_thousands_for_ncu(printed):
    (row,) = read_profile(f"k(), Context 1, Stream 7\n  Grid Size   {printed}\n")
    assert row["grid"] == [2048]


@pytest.mark.parametrize("printed", ["0,500", "0.500"])
def test_three_digits_after_a_zero_are_never_thousands(printed):
    (row,) = read_profile(f"k(), Context 1, Stream 7\n  Duration   ms   {printed}\n")
    assert row["duration_s"] == 0.0005


@pytest.mark.parametrize(
    ("printed", "capability"), [("8", "8.0"), ("8,6", "8.6"), ("7.5E+00", "7.5"), ("n/a", None), ("nan", None)]
)
def test_a_compute_capability_is_a_version_or_unknown(printed, capability):
    (row,) = read_profile(NCU["details.csv"].replace('"8.0"', f'"{printed}"'))
    assert row["extra"].get("compute_capability") == capability


@pytest.mark.parametrize("layout", ["details.csv", "details.txt", "summary.txt"])
@pytest.mark.parametrize("byte", [b"\xe2", b"\xc2"])
def test_the_first_byte_of_a_wide_separator_changes_nothing(layout, byte):
    data = re.sub(rb"(?<=\d),(?=\d{3})", byte, NCU[layout].encode())
    assert files.read(data) == read_profile(NCU[layout])


def test_a_rule_s_advice_on_two_lines_is_no_launch_whatever_the_order_of_columns():
    header, *rows = csv.reader(io.StringIO(NCU["details.csv"].split("\n", 2)[2]))
    output = io.StringIO()
    csv.writer(output).writerows((row + [""] * len(header))[: len(header)][::-1] for row in (header, *rows))
    assert read_profile(output.getvalue()) == read_profile(NCU["details.csv"])


def test_each_launch_shape_has_its_own_row():
    rows = read_profile(NCU["details.txt"].replace("(64, 32, 1)", "(8, 1, 1)", 1))
    assert [(math.prod(row["grid"]), row["duration_s"]) for row in rows] == [(8, 0.0012), (2048, 0.0013)]


def test_tables_of_the_same_launches_are_joined_and_counted_once():
    (row,) = read_profile(NVPROF["summary.txt"] + NVPROF["trace.txt"] + "3  runs  done\n" + NVPROF["metrics.txt"])
    assert (row["launches"], row["duration_s"], row["grid"]) == (2, 0.0025, [64, 32, 1])
    assert row["counters"]["achieved_occupancy"] == 0.5


def test_the_summaries_of_several_processes_add_up():
    (row,) = read_profile(NVPROF["summary.csv"] * 3)
    assert (row["launches"], row["duration_s"]) == (6, 0.0075)


def test_counters_that_nvprof_averaged_over_shapes_say_so():
    rows = read_profile(NVPROF["trace.txt"].replace("(64 32 1)", "(8 1 1)", 1) + NVPROF["metrics.txt"])
    assert [row["extra"]["counters_span_shapes"] for row in rows] == [True, True]


def test_both_tools_give_the_same_counters():
    ncu = """k(), Context 1, Stream 7
      dram__bytes_read.sum                                   Kbyte   32
      dram__bytes_write.sum                                  Kbyte   64
      L2 Sectors (lts__t_sectors.sum)                       sector   4,000 (1,500; 2,500)
      smsp__sass_thread_inst_executed_op_integer_pred_on.sum  inst   700
      smsp__sass_thread_inst_executed_op_fadd_pred_on.sum     inst   10
      smsp__sass_thread_inst_executed_op_fmul_pred_on.sum     inst   20
      smsp__sass_thread_inst_executed_op_ffma_pred_on.sum     inst   30
      smsp__inst_executed.avg.per_cycle_active          inst/cycle   0.25
    """
    metrics = {
        "dram_read_transactions": 1000,
        "dram_write_transactions": 2000,
        "l2_read_transactions": 1500,
        "l2_write_transactions": 2500,
        "inst_integer": 700,
        "flop_count_sp": 90,
    }
    nvprof = "Device,Kernel,Invocations,Metric Name,Avg\n" + "".join(f"T4,k(),1,{m},{n}\n" for m, n in metrics.items())
    expected = {
        "dram_bytes": 96_000,
        "dram_read_bytes": 32_000,
        "dram_write_bytes": 64_000,
        "fp32_operations": 90,
        "integer_instructions": 700,
        "l2_bytes": 128_000,
    }
    assert read_profile(ncu)[0]["counters"] == read_profile(nvprof)[0]["counters"] == expected


@pytest.mark.parametrize("layout", [name for name in NCU if name.endswith(".txt")])
def test_a_heading_that_was_wrapped_at_any_width(layout):
    def between_words(line, width):
        return textwrap.fill(line, width, subsequent_indent=" " * 10, break_long_words=False, break_on_hyphens=False)

    def as_a_terminal(line, width):
        return "\n".join(line[start : start + width] for start in range(0, len(line), width))

    expected = read_profile(NCU[layout])
    for wrap in (between_words, as_a_terminal):
        for width in range(40, 110):
            text = "\n".join(wrap(line, width) if BLUR in line else line for line in NCU[layout].split("\n"))
            assert read_profile(text) == expected, (wrap.__name__, width)


def test_a_name_above_its_shape_and_right_below_the_last_kernel():
    launch = "  {}\n  (8, 1, 1)x(32, 1, 1), Context 1, Stream 7, Device 0, CC 8.6\n    Duration   us   {}\n"
    rows = read_profile(launch.format("blur(float *)", 90) + launch.format("sgemm_nn", 10))
    assert [(row["name"], row["duration_s"]) for row in rows] == [("blur(float *)", 9e-5), ("sgemm_nn", 1e-5)]


@pytest.mark.parametrize(("older", "tc", "expected"), [(4, 40, 0.4), (30, 0, 0.3)])
def test_the_busier_of_blackwell_s_tensor_pipes_counts(older, tc, expected):
    metric = "    sm__pipe_{}_cycles_active.avg.pct_of_peak_sustained_active  %  {}\n"
    text = (
        "  gemm (1, 1, 1)x(32, 1, 1), Context 1, Stream 7\n" + metric.format("tensor", older) + metric.format("tc", tc)
    )
    assert read_profile(text)[0]["counters"] == {"tensor_utilisation": expected}
