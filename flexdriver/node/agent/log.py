"""Copies the driver's log file to the agent's output, so that kubectl logs shows the call-outs."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

BACKLOG = 64 * 1024
_CHUNK = 64 * 1024


class LogFollower:
    """Follows a file by name, across rotation and truncation, and hands on whole lines only."""

    def __init__(self, output: BinaryIO) -> None:
        self._output = output
        self._file: BinaryIO | None = None
        self._started = False

    def copy_new_lines(self, path: Path) -> None:
        with suppress(OSError):  # It is between two names, or not there yet.
            # Asked before the old file is drained, so that no line falls between the two.
            replaced = not self._file or not os.path.samestat(os.fstat(self._file.fileno()), path.stat())
            if replaced:
                self._drain()
                self._open(path)
        self._started = True
        self._drain()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _open(self, path: Path) -> None:
        file = path.open("rb")
        self.close()
        self._file = file
        # A new agent shows only the recent past.
        if not self._started and os.fstat(file.fileno()).st_size > BACKLOG:
            file.seek(-BACKLOG, os.SEEK_END)
            file.readline(_CHUNK)

    def _drain(self) -> None:
        if not (file := self._file):
            return
        if os.fstat(file.fileno()).st_size < file.tell():
            file.seek(0)
        while line := file.readline(_CHUNK):
            if not line.endswith(b"\n") and len(line) < _CHUNK:
                file.seek(-len(line), os.SEEK_CUR)
                break
            self._output.write(line)
        self._output.flush()
