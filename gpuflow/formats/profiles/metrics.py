"""What each version of ncu and nvprof calls each of gpuflow's counters. docs/reference/formats.md defines them."""

import re
from collections.abc import Mapping

_ELAPSED = ".avg.pct_of_peak_sustained_elapsed"
_ACTIVE = ".avg.pct_of_peak_sustained_active"
_SECTOR_BYTES = 32
_WARP_THREADS = 32


def metric_label(text: str) -> str:
    """A column's or metric's name, whatever its case and spacing. Its punctuation tells metrics apart."""
    return " ".join(text.lower().split())


def _thread_instructions(operation: str) -> str:
    return f"sm__sass_thread_inst_executed_op_{operation}_pred_on.sum"


#: Each name of ours, and ncu's label, ncu's metric (then its names before 2020) and nvprof's metric for it.
#: `smsp__` is read as `sm__`, but for averages per cycle, which differ fourfold.
_SOURCES: dict[str, list[str]] = {
    "duration_s": ["Duration", "gpu__time_duration.sum", "gpu__time_duration.avg", "gpu__time_duration"],
    "registers": ["Registers Per Thread", "launch__registers_per_thread"],
    "static_shared_bytes": ["Static Shared Memory Per Block", "launch__shared_mem_per_block_static"],
    "dynamic_shared_bytes": ["Dynamic Shared Memory Per Block", "launch__shared_mem_per_block_dynamic"],
    "theoretical_occupancy": ["Theoretical Occupancy", "sm__maximum_warps_per_active_cycle_pct"],
    "capability_major": ["device__attribute_compute_capability_major"],
    "capability_minor": ["device__attribute_compute_capability_minor"],
    "multiprocessors": ["# SMs", "launch__sm_count", "device__attribute_multiprocessor_count"],
    "waves": ["Waves Per SM", "launch__waves_per_multiprocessor"],
    "achieved_occupancy": [
        "Achieved Occupancy",
        f"sm__warps_active{_ACTIVE}",
        "sm__active_warps_avg_per_active_cycle_pct",
        "achieved_occupancy",
    ],
    "sm_utilisation": [
        "Compute (SM) Throughput",
        "Compute (SM) [%]",
        "SM [%]",
        f"sm__throughput{_ELAPSED}",
        "sm__sol_pct",
    ],
    "memory_utilisation": ["Memory [%]", f"gpu__compute_memory_throughput{_ELAPSED}", "gpu__compute_memory_sol_pct"],
    "dram_utilisation": [
        "DRAM Throughput",
        "SOL DRAM",
        "SOL FB",
        f"gpu__dram_throughput{_ELAPSED}",
        f"dram__throughput{_ELAPSED}",
        "fbpa__sol_pct",
        "dram_utilization",
    ],
    "l2_utilisation": [
        "L2 Cache Throughput",
        "SOL L2 Cache",
        "SOL L2",
        f"lts__throughput{_ELAPSED}",
        "ltc__sol_pct",
        "l2_utilization",
    ],
    "l1_utilisation": [
        "L1/TEX Cache Throughput",
        "SOL L1/TEX Cache",
        "SOL TEX",
        f"l1tex__throughput{_ACTIVE}",
        f"l1tex__throughput{_ELAPSED}",
        "tex__sol_pct",
        "tex_utilization",
    ],
    "issue_utilisation": [
        "Issue Slots Busy",
        f"sm__inst_issued{_ACTIVE}",
        f"sm__issue_active{_ACTIVE}",
        "issue_slot_utilization",
    ],
    "integer_utilisation": ["ALU"],
    "fp16_utilisation": ["FP16", "half_precision_fu_utilization"],
    "fp32_utilisation": ["FMA", "single_precision_fu_utilization"],
    "fp64_utilisation": ["FP64", "double_precision_fu_utilization"],
    "tensor_utilisation": ["Tensor (All)", "tensor_precision_fu_utilization"],
    "sm_activity": [f"sm__cycles_active{_ELAPSED}", "sm_efficiency", "sm_activity"],
    "active_cycles": ["SM Active Cycles", "sm__cycles_active.avg", "sm__active_cycles_avg"],
    "cycles": ["Elapsed Cycles", "gpc__cycles_elapsed.max", "gpc__elapsed_cycles_max"],
    "ipc": [
        "Executed Ipc Active",
        "sm__inst_executed.avg.per_cycle_active",
        "sm__inst_executed_avg_per_active_cycle",
        "ipc",
        "executed_ipc",
    ],
    "warp_efficiency": ["warp_execution_efficiency"],
    "active_threads": ["Avg. Active Threads Per Warp", "sm__thread_inst_executed_per_inst_executed.ratio"],
    "branch_efficiency": [
        "Branch Efficiency",
        "sm__sass_average_branch_targets_threads_uniform.pct",
        "branch_efficiency",
    ],
    "warps": ["sm__warps_launched.sum", "warps_launched"],
    "instructions": ["Executed Instructions", "sm__inst_executed.sum", "smsp__inst_executed_sum", "inst_executed"],
    "integer_instructions": [_thread_instructions("integer"), "inst_integer"],
    "l1_hit_rate": [
        "L1/TEX Hit Rate",
        "L1 Hit Rate",
        "l1tex__t_sector_hit_rate.pct",
        "tex__hitrate_pct",
        "tex_cache_hit_rate",
    ],
    "l2_hit_rate": [
        "L2 Hit Rate",
        "lts__t_sector_hit_rate.pct",
        "lts__request_total_sectors_hitrate_pct",
        "l2_tex_hit_rate",
    ],
    "l1_bytes": ["l1tex__t_bytes.sum"],
    "l2_bytes": ["lts__t_bytes.sum"],
    "l2_sectors": ["lts__t_sectors.sum"],
    "dram_bytes": ["dram__bytes.sum"],
    "dram_bytes_per_s": ["Memory Throughput", "DRAM Bandwidth", "dram__bytes.sum.per_second", "dram__bytes_per_sec"],
}
_PIPES = {"integer": "alu", "fp16": "fp16", "fp32": "fma", "fp64": "fp64", "tensor": "tensor"}
for _work, _pipe in _PIPES.items():
    _SOURCES[f"{_work}_utilisation"] += [f"sm__pipe_{_pipe}_cycles_active{base}" for base in (_ACTIVE, _ELAPSED)]
    _SOURCES[f"{_work}_issued"] = [f"sm__inst_executed_pipe_{_pipe}{_ACTIVE}"]
#: Blackwell's matrix instructions run on `tc`, and older ones on `tensor`, of which a profile may have only the parts.
_TENSOR_PIPES = ("tc", *(f"tensor_{part}_{mma}" for part in ("op", "subpipe") for mma in ("hmma", "imma", "dmma")))
for _pipe in _TENSOR_PIPES:
    _SOURCES[_pipe] = [f"sm__pipe_{_pipe}_cycles_active{base}" for base in (_ACTIVE, _ELAPSED)]
_SOURCES["tc"].append("TC")
for _shape in ("grid", "block"):
    _SOURCES[f"{_shape}_size"] = [f"{_shape} size", f"launch__{_shape}_size"]
    for _axis in "xyz":
        _SOURCES[f"{_shape}_{_axis}"] = [f"launch__{_shape}_dim_{_axis}"]
for _way in ("read", "write"):
    _SOURCES[f"dram_{_way}_bytes"] = [f"dram__bytes_{_way}.sum", f"dram__{_way}_bytes", f"dram_{_way}_bytes"]
    _SOURCES[f"dram_{_way}_sectors"] = [f"dram__sectors_{_way}.sum", f"dram_{_way}_transactions"]
    _SOURCES[f"dram_{_way}_rate"] = [f"dram__bytes_{_way}.sum.per_second", f"dram_{_way}_throughput"]
    _SOURCES[f"l2_{_way}_sectors"] = [f"lts__t_sectors_op_{_way}.sum", f"l2_{_way}_transactions"]
for _way, _short in (("load", "ld"), ("store", "st")):
    # Not nvprof's gld_transactions, whose size depends on the architecture: Maxwell and Pascal count a sector twice.
    _SOURCES[f"global_{_way}_sectors"] = [f"l1tex__t_sectors_pipe_lsu_mem_global_op_{_short}.sum"]
    _SOURCES[f"shared_{_way}_transactions"] = [
        f"l1tex__data_pipe_lsu_wavefronts_mem_shared_op_{_short}.sum",
        f"shared_{_way}_transactions",
    ]
    for _space in ("global", "shared", "local"):
        _SOURCES[f"{_space}_{_way}s"] = [
            f"sm__inst_executed_op_{_space}_{_short}.sum",
            f"sm__sass_inst_executed_op_{_space}_{_short}.sum",
            f"sass__inst_executed_{_space}_{_way}s",
            f"inst_executed_{_space}_{_way}s",
        ]
for _bits, _letter, _precision in ((16, "h", "hp"), (32, "f", "sp"), (64, "d", "dp")):
    _SOURCES[f"fp{_bits}_instructions"] = [_thread_instructions(f"fp{_bits}"), f"inst_fp_{_bits}"]
    _SOURCES[f"fp{_bits}_operations"] = [f"flop_count_{_precision}", f"flops_{_precision}"]
    for _operation in ("add", "mul", "fma"):
        _SOURCES[f"fp{_bits}_{_operation}"] = [
            _thread_instructions(_letter + _operation),
            f"flop_count_{_precision}_{_operation}",
        ]

_OURS = {metric_label(source): name for name, sources in _SOURCES.items() for source in sources}

#: A counter that the profile lacks is the weighted sum of these, if it has them all. Earlier entries feed later ones.
_SUMS: list[tuple[str, dict[str, float]]] = [
    ("warp_efficiency", {"active_threads": 1 / _WARP_THREADS}),
    *((f"{work}_utilisation", {f"{work}_issued": 1.0}) for work in _PIPES),
    ("dram_read_bytes", {"dram_read_sectors": _SECTOR_BYTES}),
    ("dram_write_bytes", {"dram_write_sectors": _SECTOR_BYTES}),
    ("dram_bytes", {"dram_read_bytes": 1, "dram_write_bytes": 1}),
    ("dram_bytes_per_s", {"dram_read_rate": 1, "dram_write_rate": 1}),
    ("l2_bytes", {"l2_sectors": _SECTOR_BYTES}),
    ("l2_bytes", {"l2_read_sectors": _SECTOR_BYTES, "l2_write_sectors": _SECTOR_BYTES}),
    ("l1_bytes", {"global_load_sectors": _SECTOR_BYTES, "global_store_sectors": _SECTOR_BYTES}),
    ("shared_transactions", {"shared_load_transactions": 1, "shared_store_transactions": 1}),
    *(
        (f"{space}_instructions", {f"{space}_loads": 1.0, f"{space}_stores": 1.0})
        for space in ("global", "shared", "local")
    ),
    *((f"{fp}_operations", {f"{fp}_add": 1.0, f"{fp}_mul": 1.0, f"{fp}_fma": 2.0}) for fp in ("fp16", "fp32", "fp64")),
]

#: Read only to work out a counter.
_INGREDIENTS = {part for _, parts in _SUMS for part in parts} - {name for name, _ in _SUMS} | {"active_cycles"}

_LABEL_AND_NAME = re.compile(r" \((\w+__[\w.]+)\)$")


def our_name(metric: str, unit: str = "") -> str | None:
    """gpuflow's name for a metric, or None if it has no use for it."""
    if both := _LABEL_AND_NAME.search(metric):
        metric = both[1]
    metric = metric_label(metric)
    if metric == "memory throughput" and unit == "%":  # one label for two metrics
        return "memory_utilisation"
    if metric not in _OURS and ".avg.per_cycle" not in metric:
        metric = metric.replace("smsp__", "sm__")
    return _OURS.get(metric)


def counters_from(values: Mapping[str, float]) -> dict[str, float]:
    """Complete what was read with what follows from it, so that every tool's profile gives the same counters."""
    known = dict(values)
    for name, parts in _SUMS:
        if name not in known and parts.keys() <= known.keys():
            known[name] = sum(weight * known[part] for part, weight in parts.items())
    if tensor_pipes := [known.pop(pipe) for pipe in _TENSOR_PIPES if pipe in known]:
        known["tensor_utilisation"] = max(known.get("tensor_utilisation", 0.0), *tensor_pipes)
    if "active_cycles" in known and known.get("cycles", 0) >= 1:
        known.setdefault("sm_activity", min(known["active_cycles"] / known["cycles"], 1.0))
    return {name: value for name, value in sorted(known.items()) if name not in _INGREDIENTS}
