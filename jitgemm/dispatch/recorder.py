"""Appends calls to a recording, beside any number of other threads and processes."""

import contextlib
import os
import stat
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from jitgemm import forks, process
from jitgemm.errors import Error
from jitgemm.jit.cache.lock import held_if_possible
from jitgemm.planning.demands import sizes_of
from jitgemm.process import log
from jitgemm.spec.documents import MAX_FILE_BYTES
from jitgemm.spec.experts import LAYER_FIELDS
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem
from jitgemm.spec.recording import MARK, is_recording, line_of, lines_of, request_in
from jitgemm.spec.request import Request, option_fields, request_for_call

# A writer holds the lock for well under this. One that was stopped never lets go.
_PATIENCE_SECONDS = 0.25


class Recorder:
    """Holds no lock or descriptor between calls, so a fork can come at any time. A race costs a spare line at most."""

    def __init__(self, path: str) -> None:
        self._path = os.path.expanduser(path)
        self._seen: set[Hashable] = set()
        self._bytes_read = 0
        self._has_warned = False

    def record(self, problem: Problem, options: Options) -> None:
        request = request_for_call(problem, options)
        if _kind_of(request) in self._seen:
            return
        try:
            self._path = os.path.abspath(self._path)  # the process may change directory later
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            with open(self._path, "a+b", buffering=0, opener=_without_blocking) as file:
                if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    raise OSError("it is not a regular file")
                # NFS does not append atomically without a lock.
                with held_if_possible(Path(f"{self._path}.lock"), "the recording", _PATIENCE_SECONDS):
                    self._append(file, request)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("cannot record to %s: %s; check JITGEMM_RECORD", self._path, error.strerror or error)

    def _append(self, file: BinaryIO, request: Request) -> None:
        unfinished = self._read_new_lines(file)
        if _kind_of(request) not in self._seen:
            # One write, so that lines stay whole even without the lock.
            line = b"\n" * unfinished + line_of(request).encode() + b"\n"
            if self._bytes_read + len(line) > MAX_FILE_BYTES:
                raise OSError(f"it has reached the limit of {MAX_FILE_BYTES >> 20} MB")
            if file.write(line) < len(line):
                raise OSError("there was room for only part of a line")
            self._seen.add(_kind_of(request))

    @forks.postponed()  # Python imports a codec on first use
    def _read_new_lines(self, file: BinaryIO) -> bool:
        """Learns what other ranks and earlier runs have written. Returns whether the last line is unfinished."""
        start = self._bytes_read
        if start > os.fstat(file.fileno()).st_size:  # it was emptied or replaced
            start, self._seen = 0, set()
        data = os.pread(file.fileno(), MAX_FILE_BYTES, start)
        text = data.decode("utf-8-sig", errors="replace")
        if start == 0 and not is_recording(text) and not f'{{"{MARK}"'.startswith(text.strip("\0\r\n ")):
            raise OSError("it holds something other than a recording")
        for _, line in lines_of(text):
            with contextlib.suppress(Error):
                self._seen.add(_kind_of(request_in(line)))
        self._bytes_read = start + data.rfind(b"\n") + 1
        return data[-1:] not in (b"", b"\n")


recorder_for = process.once(Recorder)


def _kind_of(request: Request) -> Hashable:
    """Calls of one kind share a set of kernels. Powers of two of the rows count too, to show the sizes a run met."""
    problem, options = request.problem, replace(request.options, sm_count=None, expected_m=None)
    magnitudes = problem.m.bit_length(), (request.options.expected_m or 0).bit_length()
    layer = tuple(getattr(problem, name) for name in LAYER_FIELDS)
    return layer, problem.traits, sizes_of(problem, options), magnitudes, tuple(option_fields(options).items())


def _without_blocking(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK, 0o666)  # or a pipe could hang the call
