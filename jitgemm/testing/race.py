"""The timing method on the driver API alone."""

import contextlib
from collections.abc import Callable, Hashable, Mapping
from itertools import pairwise
from typing import Any, TypeVar

from jitgemm.gpu import driver
from jitgemm.testing import method

Name = TypeVar("Name", bound=Hashable)


def race(
    contenders: Mapping[Name, Callable[[int, int], None]], copies: int, calls: int, rounds: int
) -> dict[Name, float]:
    """Each contender's microseconds per call. A contender takes the number of a weight's copy, and a stream.

    The device's context must be current, and the operands ready.
    """
    cuda = driver.api()
    with contextlib.ExitStack() as cleanup:
        stream = int(driver.call("cuStreamCreate", int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        cleanup.callback(cuda.cuStreamDestroy, stream)
        graphs = {}
        for name, contender in contenders.items():
            graphs[name] = _capture(contender, copies, calls, stream)
            cleanup.callback(cuda.cuGraphExecDestroy, graphs[name])
        turns, events = method.turns(graphs, rounds), []
        for _ in range(len(turns) + 1):
            events.append(driver.call("cuEventCreate", int(cuda.CUevent_flags.CU_EVENT_DEFAULT)))
            cleanup.callback(cuda.cuEventDestroy, events[-1])
        cleanup.callback(cuda.cuStreamSynchronize, stream)  # after an interrupt too, before the operands are freed

        # Nothing waits until the end, so the host runs ahead and no turn includes its time.
        driver.call("cuEventRecord", events[0], stream)
        for name, end in zip(turns, events[1:], strict=True):
            driver.call("cuGraphLaunch", graphs[name], stream)
            driver.call("cuEventRecord", end, stream)
        driver.call("cuStreamSynchronize", stream)

        times = [driver.call("cuEventElapsedTime", start, end) * 1000 / calls for start, end in pairwise(events)]
    return method.at_one_clock(turns[len(graphs) :], times[len(graphs) :])


def _capture(contender: Callable[[int, int], None], copies: int, calls: int, stream: int) -> Any:
    cuda = driver.api()
    driver.call("cuStreamBeginCapture", stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    with contextlib.ExitStack() as cleanup:
        try:
            for index in range(calls):
                contender(index % copies, stream)
        finally:
            status, graph = cuda.cuStreamEndCapture(stream)
            if not status:
                cleanup.callback(cuda.cuGraphDestroy, graph)
        if status:
            raise driver.failure("cuStreamEndCapture", status)
        return driver.call("cuGraphInstantiate", graph, 0)
