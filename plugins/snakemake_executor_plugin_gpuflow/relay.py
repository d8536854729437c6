"""A job's output, on its way to Snakemake's terminal."""

import codecs
import os
import re
from contextlib import suppress
from typing import TextIO

#: It begins a line of ours, which is passed on only once however many jobs have it.
NOTICE = "gpuflow: Rule "
#: What the Snakemake inside each job says of itself. Only `--quiet all` would stop it, which also hides errors.
_CHATTER = re.compile(
    r"^(Building DAG of jobs\.\.\.|Using shell: \S+|Select jobs to execute\.\.\.|Execute \d+ jobs\.\.\."
    r"|Storing output in storage\.|Elapsed time: \d+:\d\d:\d\d\.\d{6}|Shutting down, this might take some time\."
    r"|(Singularity containers|Conda environments): ignored"
    r"|Config file .* by additional config specified via the command line\."
    r"|Exiting because a job execution failed\. Look above for error messages)\n",
    re.MULTILINE,
)


class Relay:
    """Passes on to one of our streams what a job, perhaps on another node, appends to a file."""

    def __init__(self, path: str, stream: TextIO, notices: set[str]) -> None:
        self.path = path
        self._stream = stream
        self._notices = notices
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        open(path, "x").close()  # NFS would remember for a while that it was missing.

    def pass_on(self) -> None:
        with suppress(OSError, UnicodeError), open(self.path, "rb") as file:
            file.seek(self._offset)
            while chunk := file.read(2**20):
                text = self._decoder.decode(chunk)
                if not self._offset and text.startswith(NOTICE):
                    notice, _, rest = text.partition("\n")
                    text = rest if notice in self._notices else text
                    self._notices.add(notice)
                self._offset += len(chunk)
                self._stream.write(_CHATTER.sub("", text))
                self._stream.flush()

    def close(self) -> None:
        with suppress(OSError):
            os.remove(self.path)
