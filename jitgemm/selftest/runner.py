"""Runs the self-test's cases in a child process, and starts another when one hangs or crashes."""

import contextlib
import json
import os
import pickle
import select
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from jitgemm import settings
from jitgemm.errors import Error
from jitgemm.jit.build import Build
from jitgemm.planning.experts import resolve_layer
from jitgemm.planning.launch import Launch
from jitgemm.planning.resolve import resolve
from jitgemm.selftest.cases import Case
from jitgemm.selftest.layer_cases import LayerCase
from jitgemm.spec.target import Target
from jitgemm.workloads.packers import round_trip_builds

_CHILD = "jitgemm.selftest.check"

_FATAL = ("crashed", "hung")

# A process that is stuck inside the driver can outlive even SIGKILL.
_KILL_SECONDS = 10


class Result(NamedTuple):
    number: int
    state: str  # "right", "wrong", "error", "crashed", "hung" or "skipped"
    detail: str


def kernels_of(cases: Iterable[Case | LayerCase], target: Target) -> list[Build]:
    found: dict[str, Build] = {}
    for case in cases:
        found |= {build.key: build for build in round_trip_builds(case.problem, target.arch)}
        with contextlib.suppress(Error):  # the child meets it again, and reports it with its case
            found |= {each.kernel.build.key: each.kernel.build for each in _launches(case, target)}
    return list(found.values())


def _launches(case: Case | LayerCase, target: Target) -> Iterable[Launch]:
    if isinstance(case, LayerCase):
        return resolve_layer(case.problem, target, case.options).launches
    return resolve(case.problem, target, case.options)


def results_of(cases: Mapping[int, Case | LayerCase], device: int, timeout: float) -> Iterator[Result]:
    """A result for each of these numbered cases. `timeout` is the seconds that any one may take."""
    left = dict(cases)
    while left:
        with contextlib.closing(_answers(list(left.values()), device, timeout)) as answers:
            for number, (state, detail) in zip(list(left), answers, strict=False):
                case = left.pop(number)
                yield Result(number, state, detail)
                if state in _FATAL:
                    # The kernel's other cases would each be likely to cost a time-out or a new process too.
                    for other in [other for other in left if _kernel_of(left[other]) == _kernel_of(case)]:
                        del left[other]
                        yield Result(other, "skipped", f"its kernel {state} in case {number}")
                    break


def _kernel_of(case: Case | LayerCase) -> tuple[Any, ...]:
    return case.problem.traits, replace(case.config, swizzle=None), case.dynamic


def _answers(cases: list[Case | LayerCase], device: int, timeout: float) -> Generator[tuple[str, str], None, None]:
    """One child's (state, detail) for each case in turn, ending in a fatal one if it stops answering."""
    # The child must import this very jitgemm. BLAS threads only slow such small references.
    variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryFile() as work, tempfile.TemporaryFile() as log:
        pickle.dump((device, cases), work)
        work.seek(0)
        command = [sys.executable, "-P", "-m", _CHILD]
        # Unbuffered, so that `select` sees every line that has not been read.
        child = subprocess.Popen(
            command, bufsize=0, stdin=work, stdout=subprocess.PIPE, stderr=log, env=settings.for_child(**variables)
        )
        assert child.stdout
        try:
            while select.select([child.stdout], [], [], timeout)[0]:
                line = child.stdout.readline()
                if not line.endswith(b"\n"):
                    _stop(child, patience=1)
                    log.seek(0)
                    last_words = log.read().decode(errors="replace").strip().splitlines()[-5:]
                    yield "crashed", "\n".join([f"the process ended with status {child.returncode}", *last_words])
                    return
                state, detail = json.loads(line)
                yield state, detail
            yield "hung", f"no result within {timeout:g} s"
        finally:
            _stop(child, patience=0)
            child.stdout.close()


def _stop(child: "subprocess.Popen[bytes]", patience: float) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(patience)
    child.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_KILL_SECONDS)
