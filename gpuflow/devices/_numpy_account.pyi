from array import array
from collections.abc import Callable

class NumpyAccount:
    """An `Account` that is NumPy's data handler, under `handler_name`, between `enter` and `leave`.

    Once it is closed, what it holds outside the file in `overflow_folder` counts in `resident[0]`.
    """

    def __new__(
        cls, limit_bytes: int, handler_name: str, resident: array[int], overflow_folder: bytes, /
    ) -> NumpyAccount: ...
    @property
    def live_bytes(self) -> int: ...
    @property
    def overflow_bytes(self) -> int: ...
    @property
    def most_overflow_bytes(self) -> int: ...
    @property
    def peak_bytes(self) -> int: ...
    @property
    def limit_bytes(self) -> int: ...
    @property
    def overdrawn_bytes(self) -> int: ...
    def enter(self, at_limit: Callable[[int, bool], int], /) -> None: ...
    def leave(self) -> None: ...
    def set_limit(self, limit_bytes: int, /) -> int: ...
    def take_recent_peak_bytes(self) -> int:
        """The most that it has held since this was last called, with the freed blocks that it keeps for reuse."""

    def close(self) -> list[tuple[float, int]]: ...

# The sampler of the process's RAM, in `ram/sampler.c`

def watch_thread(native_id: int, /) -> None:
    """Its work is noted apart from that of the helper threads, for as long as it lives."""

def begin_task() -> bool:
    """Returns whether the caller must now start a thread on `keep_sampling`."""

def end_task() -> None: ...
def sample() -> bool:
    """Take one sample now. False without procfs."""

def keep_sampling() -> None:
    """Returns once no task has run for a while."""

def await_changes(timeout_s: float, /) -> bool:
    """False once the sampling has stopped."""

def has_changes() -> bool: ...
def take_changes() -> list[tuple[float, int, int, int, int, list[tuple[int, int, int, float, bool]]]]:
    """The fields of each `Change`, and of each `Work` in it."""

def take_peak_anonymous_bytes() -> int:
    """The most that any sample has shown since this was last called."""

def untouched_bytes() -> int:
    """Of NumPy's blocks, what has not been written to, and so takes no RAM yet."""

def trim_heap() -> None:
    """Have malloc give its free pages back to the kernel."""

def bound_heap() -> None:
    """Have malloc give large blocks back as they are freed, from now on."""
