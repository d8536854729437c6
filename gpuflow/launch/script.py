"""Running a user's script in this process, as `python SCRIPT` would."""

import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from gpuflow.cluster.mutation import is_installed
from gpuflow.errors import InputError
from gpuflow.signals import handle_sigterm
from gpuflow.tasks import noting_origins

#: A file of data that is named by mistake is refused before it fills the memory.
_LARGEST_SCRIPT_BYTES = 50 * 10**6
#: Long enough for the main thread to leave the hook that asks for the repeat.
_REPEAT_AFTER_S = 0.1


class Terminated(KeyboardInterrupt):
    """SIGTERM, raised in the main thread so that the store is sealed on the way out."""


class Script(NamedTuple):
    path: Path
    source: bytes
    code: CodeType
    arguments: tuple[str, ...]


def load_script(path: str | os.PathLike[str], arguments: tuple[str, ...] = ()) -> Script:
    """Its faults are found before any cluster is started."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            source = file.read(_LARGEST_SCRIPT_BYTES + 1)
        if len(source) > _LARGEST_SCRIPT_BYTES:
            raise ValueError("it is larger than 50 MB")
        return Script(path, source, compile(source, path.absolute(), "exec", dont_inherit=True), arguments)
    except OSError as error:
        advice = "; name the script alone" if re.fullmatch(r"python[\d.]*", str(path)) else ""
        raise InputError(f"cannot read the script {path}: {error.strerror}{advice}") from None
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not a Python script: {error}") from None


def run_script(script: Script, on_sigterm: Callable[[], None] = lambda: None) -> BaseException | None:
    """Run it as `__main__`, which it stays until the process ends. Returns what it raised."""
    signalled: list[Terminated] = []

    def raise_terminated(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if not signalled:
            signalled.append(Terminated())
            on_sigterm()
        raise Terminated

    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = str(script.path.absolute())
    sys.argv = [str(script.path), *script.arguments]
    sys.path.insert(0, str(script.path.resolve().parent))
    handle_sigterm(raise_terminated)
    sys.unraisablehook = partial(_repeat_dropped_sigterm, raise_terminated, sys.unraisablehook)
    ending = None
    try:
        try:
            with noting_origins():
                exec(script.code, vars(main))
        except (Exception, SystemExit) as error:
            ending = error
        while not signalled and (threads := [thread for thread in threading.enumerate() if _is_scripts_own(thread)]):
            threads[0].join()
    except BaseException as error:
        return error
    # What fails while the script unwinds has failed of the signal.
    return signalled[0] if signalled and not isinstance(ending, SystemExit) else ending


def report_ending(error: BaseException | None) -> int:
    """Print what Python would have, and return the exit code."""
    if error is None:
        return 0
    if isinstance(error, KeyboardInterrupt):
        return 128 + (signal.SIGTERM if isinstance(error, Terminated) else signal.SIGINT)
    if not isinstance(error, SystemExit):
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
    elif error.code is None or isinstance(error.code, int):
        return error.code or 0
    else:
        print(error.code, file=sys.stderr)
    return 1


def _repeat_dropped_sigterm(
    handler: Callable[[int, FrameType | None], None], usual_hook: Callable[[Any], object], dropped: Any
) -> None:
    """Python drops what is raised within a fork hook or a finalizer, and the script would go on."""
    if dropped.exc_type is not Terminated:
        usual_hook(dropped)
        return
    handle_sigterm(handler)
    timer = threading.Timer(_REPEAT_AFTER_S, signal.pthread_kill, (threading.get_ident(), signal.SIGTERM))
    timer.daemon = True
    timer.start()


def _is_scripts_own(thread: threading.Thread) -> bool:
    """Python waits for these after the script's last line. Those of libraries may end only when Python exits."""
    work = getattr(thread, "_target", None) or getattr(thread, "function", None) or type(thread).run
    source = getattr(sys.modules.get(getattr(work, "__module__", "")), "__file__", None) or ""
    return not (thread.daemon or is_installed(source))
