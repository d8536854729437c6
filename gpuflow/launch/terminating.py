"""Ending promptly and quietly after SIGTERM, whatever the script, its tasks and its cluster are doing."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

#: A nanny gives its worker five seconds. Slurm's SIGKILL follows its SIGTERM by thirty at most sites.
_GRACE_S = 8.0
#: For sealing the store on a file system that hangs.
_LAST_WORDS_S = 5.0


def end_within_grace(last_words: Callable[[], None]) -> None:
    """The process may end in order until then. Without gpuflow, the signal would have ended it at once."""
    # What fails from here on has failed of the signal, which workers and their nannies may have had too.
    threading.excepthook = lambda failure: None
    for name in ("asyncio", "tornado.application", "tornado.general"):
        logging.getLogger(name).disabled = True
    for handler in logging.getLogger("distributed").handlers:
        handler.addFilter(lambda record: record.name == "distributed.gpuflow")

    def speak() -> None:
        with suppress(OSError, ValueError):  # it is closed
            sys.stdout.flush()
        last_words()

    def end() -> None:
        speaker = threading.Thread(target=speak, daemon=True)
        try:
            speaker.start()
            speaker.join(_LAST_WORDS_S)
        finally:
            os._exit(128 + signal.SIGTERM)

    timer = threading.Timer(_GRACE_S, end)
    timer.daemon = True
    timer.start()
