"""Environments whose processes load the driver meter, set up as a user's shell would."""

import functools
import shlex
import subprocess
import sys
import tempfile

from tests.fake_gpu import Machine


def with_meter(environment):
    command = [sys.executable, "-m", "gpuflow", "env"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180, check=True)
    assert done.stdout, done.stderr
    return {**environment, **dict(shlex.split(line)[1].split("=", 1) for line in done.stdout.splitlines())}


def metered(machine, **variables):
    """The fake machine's environment. The meter is proved once for all such machines."""
    return {**machine.environment(), **_variables(), **variables}


@functools.cache
def _variables():
    with tempfile.TemporaryDirectory() as folder:
        environment = Machine.create(folder).environment()
        return dict(with_meter(environment).items() - environment.items())
