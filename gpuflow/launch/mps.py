"""An MPS daemon of the user's own, which lasts as long as its cluster.

One that already answers, at CUDA_MPS_PIPE_DIRECTORY or as root's or the user's own at NVIDIA's default place, is used
instead and left running.
"""

import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Sequence

from gpuflow.devices import mps
from gpuflow.devices.driver.installation import folders_without_meter
from gpuflow.devices.processes import Output, ProcessTree
from gpuflow.errors import DeviceError

#: The daemon starts the driver on every card, which takes seconds each without persistence mode.
_START_TIMEOUT_S = 30.0
#: Ending its clients and the daemon may take this long before they are killed.
_GRACE_S = 15.0
#: Too short for anyone to notice at the start or the end.
_POLL_S = 0.05
#: A socket's path has at most 107 bytes, of which the daemon's own names take some.
_LONGEST_PARENT_BYTES = 48


class MpsDaemon:
    """It ends with `close`, or with this process however that ends."""

    def __init__(self, gpu_uuids: Sequence[str]) -> None:
        if not shutil.which(mps.CONTROL):
            raise DeviceError(f"MPS needs {mps.CONTROL}, which comes with NVIDIA's driver and is not on the PATH")
        parent = tempfile.gettempdir()
        self._folder = tempfile.mkdtemp(
            prefix="gpuflow-mps-", dir=parent if len(os.fsencode(parent)) <= _LONGEST_PARENT_BYTES else "/tmp"
        )
        #: A process with these variables is a client. It must name its GPUs by UUID, as the daemon renumbers them.
        self.variables = {
            mps.PIPE_VARIABLE: os.path.join(self._folder, "pipe"),
            mps.LOG_VARIABLE: os.path.join(self._folder, "log"),
        }
        for folder in self.variables.values():
            os.mkdir(folder, 0o700)
        self._environment = {**os.environ, **self.variables, "CUDA_VISIBLE_DEVICES": ",".join(gpu_uuids)}
        # The server belongs to no task, so it loads the driver itself and not the driver meter.
        self._environment["LD_LIBRARY_PATH"] = os.pathsep.join(folders_without_meter(os.environ))
        self._output = Output()
        self._is_unwanted = threading.Event()
        # A process tree ends with the thread that made it, and the caller's may not last.
        self._thread = threading.Thread(target=self._keep, name="gpuflow-mps", daemon=True)
        self._thread.start()
        try:
            self._wait_until_ready()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._is_unwanted.set()
        self._thread.join()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _keep(self) -> None:
        with ProcessTree(
            [sys.executable, "-I", "-S", mps.__file__, self._folder],
            env=self._environment,
            outputs=(self._output, self._output),
            stop_signal=mps.STOP_SIGNAL,
            grace_s=_GRACE_S,
        ) as tree:
            while not (tree.wait(0) or self._is_unwanted.wait(4 * _POLL_S)):
                pass

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not mps.is_running(self._environment):
            self._thread.join(_POLL_S)
            if not self._thread.is_alive():
                raise DeviceError(f"{mps.CONTROL} could not start an MPS daemon: {self._output.text.strip()}")
            if time.monotonic() > deadline:
                raise DeviceError(f"the daemon of {mps.CONTROL} did not answer in {_START_TIMEOUT_S:.0f} s")
