"""A model of the kernels' barrier protocols, run under seeded random interleavings.

A warp, or an operation in flight, is a generator. It yields wherever others may overtake it: None, or a condition
that must hold before it goes on.
"""

from random import Random


class Violation(Exception):
    pass


def require(condition, otherwise):
    if not condition:
        raise Violation(otherwise)


class Barrier:
    """An mbarrier. Waits see only the parity, as on a GPU. Arrivals say which phase they are meant for."""

    def __init__(self, cta, name, count):
        self._cta, self._name, self._count = cta, name, count
        self._pending, self._bytes, self._phase = count, 0, 0

    def arrive(self, phase, count=1, expect=0):
        require(self._cta.running, f"arrival at {self._name} of a CTA that has exited")
        require(phase == self._phase and count <= self._pending, f"arrival at {self._name} in another phase")
        self._pending -= count
        self._bytes += expect
        if not self._pending and not self._bytes:
            self._pending, self._phase = self._count, self._phase + 1

    def deliver(self, phase, size):
        self.arrive(phase, 0, -size)

    def ended(self, phase):
        return lambda: self._phase % 2 != phase % 2


class Buffer:
    """A stage, an accumulator or an inbox. Each part holds the number of the use that last wrote it."""

    def __init__(self, name):
        self.name, self.parts = name, {}

    def check(self, parts, use):
        require(all(self.parts.get(part) == use for part in parts), f"{self.name} is unwritten, or reused while live")

    def read(self, parts, use):
        self.check(parts, use)
        yield
        self.check(parts, use)


class Cta:
    def __init__(self, rank, stages, full_arrivals, empty_arrivals):
        self.rank, self.running = rank, 0
        self.stages = [Buffer("a stage") for _ in range(stages)]
        self.full = [Barrier(self, "full", full_arrivals) for _ in range(stages)]
        self.empty = [Barrier(self, "empty", empty_arrivals) for _ in range(stages)]


class Machine:
    def __init__(self, seed):
        self.random, self._actors = Random(seed), []

    def start(self, actor, cta=None):
        """A CTA exits when the last of the actors that were started in it ends."""
        if cta:
            cta.running += 1
        self._actors.append(_Actor(actor, cta, self._pace()))

    def later(self, action, *arguments):
        self.start(action(*arguments) for _ in range(1))

    def copy(self, buffer, part, use, barrier, phase, size):
        """An asynchronous write, which spoils its destination at once."""

        def land():
            buffer.parts[part] = use
            barrier.deliver(phase, size)

        buffer.parts[part] = None
        self.later(land)

    def run(self):
        while self._actors:
            ready = [actor for actor in self._actors if actor.condition is None or actor.condition()]
            require(ready, "deadlock")
            (actor,) = self.random.choices(ready, [actor.pace for actor in ready])
            if self.random.random() < 0.05:
                actor.pace = self._pace()
            try:
                actor.condition = next(actor.steps)
            except StopIteration:
                self._actors.remove(actor)
                if actor.cta:
                    actor.cta.running -= 1

    def _pace(self):
        """Far apart, so that one actor can fall a whole lap behind."""
        return self.random.choice((1, 30, 1000))


class _Actor:
    def __init__(self, steps, cta, pace):
        self.steps, self.cta, self.pace, self.condition = steps, cta, pace, None
