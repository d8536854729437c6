"""What is known about a task before it runs."""

from dataclasses import dataclass

from gpuflow.records import Features


@dataclass(frozen=True, slots=True)
class Kind:
    """The columns `kind`, `kind_version`, `function` and `code_hash` of `attempts`."""

    name: str
    version: str | None
    function: str
    code_hash: str | None


@dataclass(slots=True)
class Description:
    kind: Kind
    features: Features
    #: Arguments that may name files. Finding out is I/O, so it happens off the scheduler's loop.
    paths: tuple[str, ...] = ()
    #: The size that the user declared; for fused functions, the sum of their declarations.
    peak_bytes: int | None = None
    exclusive: bool = False
    restartable: bool = True
    #: None is a share of one device, 0 takes no lease, and more is that many whole devices of one node.
    devices: int | None = None
    #: An external program: its memory belongs to a process of its own.
    external: bool = False
    #: Where `peak_bytes` is a sum, its largest term. The task may need no more, so only this can rule a device out.
    least_peak_bytes: int | None = None
