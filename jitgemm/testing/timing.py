"""The timing method, which docs/performance.md describes: CUDA graphs, rotated weights, turns and medians."""

import contextlib
import functools
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import median
from typing import Any, TypeVar

from jitgemm.gpu import driver
from jitgemm.spec.basics import ceil_div

Name = TypeVar("Name")
Contender = Callable[[int, int], object]  # takes the number of a copy of the rotated operand, and a stream

TURN_US = 1500

_ROTATED_BYTES = 200 << 20
_MOST_COPIES = 256
_MOST_CALLS = 1000
_NEIGHBOURS = 3  # on each side of a turn
_POLISHES = 10
_LEAST_TIME = 1e-3  # where a turn was too short for the events to tell


def copies_of(weight_bytes: int) -> int:
    """Enough distinct weights that none is still in the L2 when its turn comes again."""
    return max(2, min(_MOST_COPIES, ceil_div(_ROTATED_BYTES, max(1, weight_bytes))))


def copies_in_turn(copies: int, rough_us: float, turn_us: float) -> int:
    """A turn uses every copy. Two long calls fill it, and do not care where their weights come from."""
    return 2 if 2 * rough_us > turn_us else copies


def calls_per_turn(copies: int, rough_us: float, turn_us: float) -> int:
    """Whole rotations, so that a turn never starts on a weight that the last one has just read."""
    return copies * max(1, min(round(turn_us / rough_us / copies), _MOST_CALLS // copies))


def turns(names: Collection[Name], rounds: int) -> list[Name]:
    """One round to warm up and `rounds` more, each in an order of its own."""
    return [name for number in range(rounds + 1) for name in random.Random(number).sample(list(names), len(names))]


def at_one_clock(names: Sequence[Name], times: Sequence[float]) -> dict[Name, float]:
    """Each contender's typical time, from consecutive turns during which the GPU's clock has moved.

    At the power limit it moves by several percent within a race, far more than good configs differ by. So each turn
    is measured against how slow its neighbours were for their own contenders, and the two are refined in turn.
    """
    times = [max(time, _LEAST_TIME) for time in times]
    typical = plain = medians(names, times)
    for _ in range(_POLISHES):
        seen = [time / typical[name] for name, time in zip(names, times, strict=True)]
        around = (seen[max(0, at - _NEIGHBOURS) : at] + seen[at + 1 : at + 1 + _NEIGHBOURS] for at in range(len(seen)))
        better = medians(names, [time / median(each or [1]) for time, each in zip(times, around, strict=True)])
        # Only halfway, or two contenders that judge each other would swing back and forth.
        typical = {name: (typical[name] + better[name]) / 2 for name in typical}
    # Neighbours settle only the ratios.
    level = median([plain[name] / typical[name] for name in typical] or [1])
    return {name: time * level for name, time in typical.items()}


def medians(names: Sequence[Name], times: Sequence[float]) -> dict[Name, float]:
    by_name = defaultdict(list)
    for name, time in zip(names, times, strict=True):
        by_name[name].append(time)
    return {name: median(each) for name, each in by_name.items()}


def timed_turns(
    replays: Mapping[Name, Callable[[], object]],
    stream: int,
    calls: int,
    rounds: int,
    conditions: contextlib.AbstractContextManager[None] | None = None,
) -> tuple[list[Name], list[float]]:
    """Whose each turn was, and its microseconds per call. A replay queues a graph of `calls` calls on `stream`."""
    cuda, names, events = driver.api(), turns(replays, rounds), []
    with contextlib.ExitStack() as cleanup:
        for _ in range(2 * len(names)):
            events.append(driver.call("cuEventCreate", int(cuda.CUevent_flags.CU_EVENT_DEFAULT)))
            cleanup.callback(cuda.cuEventDestroy, events[-1])
        cleanup.callback(cuda.cuStreamSynchronize, stream)  # after an interrupt too, before the operands are freed
        spans = list(zip(events[::2], events[1::2], strict=True))
        # Nothing waits until the end, so the host runs ahead and no turn includes its time.
        with conditions or contextlib.nullcontext():
            for name, (start, end) in zip(names, spans, strict=True):
                driver.call("cuEventRecord", start, stream)
                replays[name]()
                driver.call("cuEventRecord", end, stream)
        driver.call("cuStreamSynchronize", stream)
        times = [driver.call("cuEventElapsedTime", start, end) * 1000 / calls for start, end in spans]
    return names[len(replays) :], times[len(replays) :]


def race(
    contenders: Mapping[Name, Contender],
    copies: int,
    calls: int,
    rounds: int,
    conditions: contextlib.AbstractContextManager[None] | None = None,
) -> dict[Name, float]:
    """Each contender's microseconds per call, by the driver alone. The device's context must be current."""
    cuda = driver.api()
    with contextlib.ExitStack() as cleanup:
        stream = int(driver.call("cuStreamCreate", int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        cleanup.callback(cuda.cuStreamDestroy, stream)
        replays = {}
        for name, contender in contenders.items():
            graph = _capture(contender, copies, calls, stream)
            cleanup.callback(cuda.cuGraphExecDestroy, graph)
            replays[name] = functools.partial(driver.call, "cuGraphLaunch", graph, stream)
        return at_one_clock(*timed_turns(replays, stream, calls, rounds, conditions))


def _capture(contender: Contender, copies: int, calls: int, stream: int) -> Any:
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
