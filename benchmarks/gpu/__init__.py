"""Every test and benchmark that needs a GPU. Run `python -m benchmarks.gpu`.

The command installs what gpuflow needs, so it uses only the standard library and leaves gpuflow to child processes.
"""

from pathlib import Path

ROOT = Path(__file__).parents[2]
