"""What the scheduler plugin tells the live parts."""

import time

#: Markup for a browser, for rich and for Bokeh, all of which must stay text.
MARKUP = "</script><img src=x onerror=console.error(1)> [bold]$$x$$ @time"


def snapshot(run_id="run-1", function="denoise", devices=("worker-0",), **changes):
    return {
        "run_id": run_id,
        "store": "provenance",
        "mode": "place",
        "elapsed_s": 20.0,
        "waiting": 3,
        "running": 2,
        "attempts": {"ok": 1200, "error": 1},
        "growths": 4,
        "spilled_bytes": 0,
        "wait_reasons": {"memory": 3},
        "devices": [
            {
                "device_id": device_id,
                "backend": "host",
                "model": None,
                "capacity_bytes": 200_000_000,
                "used_bytes": 90_000_000,
                "leased_bytes": 120_000_000,
                "resident_bytes": 10_000_000,
                "running": 2,
                "most_running": 4,
                "power_w": None,
                "energy_j": None,
            }
            for device_id in devices
        ],
        "functions": [
            {
                "function": function,
                "attempts": 1201,
                "failed": 1,
                "restarted": 0,
                "seconds": 31.5,
                "max_peak_bytes": None,
                "max_peak_is_lower_bound": False,
                "predicted": 1190,
                "too_low": 4,
            }
        ],
        **changes,
    }


def samples(device_id="worker-0", count=40):
    start_s = time.time() - count / 4
    return [
        {
            "device_id": device_id,
            "time": start_s + tick / 4,
            "used_bytes": None if tick == 3 else 50_000_000 + tick * 1_000_000,
            "leased_bytes": 120_000_000,
            "resident_bytes": 10_000_000,
            "capacity_bytes": 200_000_000,
        }
        for tick in range(count)
    ]
