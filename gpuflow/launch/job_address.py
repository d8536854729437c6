"""The address at which a Slurm job's nodes reach its scheduler."""

import os
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address

import psutil
from distributed.utils import get_ip_interface

from gpuflow.errors import InputError
from gpuflow.launch.job_nodes import JobNode
from gpuflow.launch.local import LOOPBACK
from gpuflow.launch.slurm_job import ask_slurm

#: No packet goes there: a UDP socket only looks up its route as it connects.
_ANY_PORT = 9


def scheduler_host(nodes: Sequence[JobNode], interface: str | None) -> str:
    """This machine's end of its route to another node. Its own name may resolve to 127.0.1.1, as on Debian."""
    if interface:
        try:
            return str(get_ip_interface(interface))
        except ValueError as error:
            raise InputError(f"--interface: {error}") from None
    # Under salloc this process may be on a login node, where Slurm sets no node name.
    own_name = os.environ.get("SLURMD_NODENAME")
    if not (others := [node.name for node in nodes if node.name != own_name]):
        return LOOPBACK
    # One of them may be this very machine, if salloc was called on it.
    sources = [_source_toward(node) for node in others[:2]]
    if outward := [source for source in sources if source and not ip_address(source).is_loopback]:
        return outward[0]
    return LOOPBACK if all(sources) else _own_address(own_name)


def _source_toward(node: str) -> str | None:
    if name := _address_in_slurm(node):
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((name, _ANY_PORT))
            return str(probe.getsockname()[0])
    return None


def _address_in_slurm(node: str | None) -> str | None:
    answer = ask_slurm("scontrol", "show", "node", node) if node else ""
    found = re.search(r"\bNodeAddr=(\S+)", answer) if f"NodeName={node}" in answer.split() else None
    return found[1] if found else None


def _own_address(node: str | None) -> str:
    """Where the other nodes' addresses cannot be had. If they do not reach this one, the launch stops and says so."""
    addresses = []
    with suppress(OSError):
        addresses.append(socket.gethostbyname(_address_in_slurm(node) or socket.gethostname()))
    up = [name for name, facts in psutil.net_if_stats().items() if facts.isup]
    by_interface = psutil.net_if_addrs()
    addresses += [each.address for name in up for each in by_interface.get(name, ()) if each.family == socket.AF_INET]
    return next((address for address in addresses if not ip_address(address).is_loopback), LOOPBACK)
