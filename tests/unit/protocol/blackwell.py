"""The protocol of templates/tcgen05: a loader, the leader's MMA warp, and four epilogue warps in each CTA."""

from collections import deque
from types import SimpleNamespace

from tests.unit.protocol import Barrier, Buffer, Cta, Machine

EPILOGUE_WARPS = 4


class Blackwell:
    """One CTA or pair, with the constants that the template is rendered from."""

    def __init__(self, constants, seed):
        self.c = c = SimpleNamespace(**constants)
        self.machine = Machine(seed)
        random, arrivals = self.machine.random, SimpleNamespace(**c.arrivals)
        # For each step of each tile, whether it needs the K mask. A tile with no steps takes no part in the protocol.
        lengths = [random.choice((1, random.randint(1, 2 * c.stages + 1))) for _ in range(random.randint(0, 6))]
        self.tiles = [[c.grouping == "k" and random.random() < 0.4 for _ in range(steps)] for steps in lengths]
        self.ctas = [Cta(rank, c.stages, arrivals.full, arrivals.empty) for rank in range(c.cluster_size)]
        for cta in self.ctas:
            cta.accumulators = [Buffer("an accumulator") for _ in range(c.accumulators)]
            cta.summed = [Barrier(cta, "summed", arrivals.summed) for _ in range(c.accumulators)]
            cta.drained = [Barrier(cta, "drained", arrivals.drained) for _ in range(c.accumulators)]
            cta.landed = Barrier(cta, "landed", arrivals.landed)
        self.leader, self.issued, self.working = self.ctas[0], deque(), 0

    def run(self):
        for cta in self.ctas:
            actors = [self.load(cta), *(self.write(cta) for _ in range(EPILOGUE_WARPS))]
            for actor in actors + [self.multiply()] * (cta is self.leader):
                self.working += 1
                self.machine.start(self._until_all_are_done(actor), cta)
        self.machine.start(self.tensor_cores())
        self.machine.run()

    def _until_all_are_done(self, actor):
        yield from actor
        self.working -= 1
        yield lambda: not self.working

    def _tell_leader(self, cta, barrier, *arguments):
        if cta is self.leader:
            barrier.arrive(*arguments)
        else:
            self.machine.later(barrier.arrive, *arguments)

    def load(self, cta):
        steps, masks = [masked for tile in self.tiles for masked in tile], 0
        for use, masked in enumerate(steps):
            lap, stage = divmod(use, self.c.stages)
            full, buffer = self.leader.full[stage], cta.stages[stage]
            yield cta.empty[stage].ended(lap - 1)
            if masked:
                cta.landed.arrive(masks, expect=self.c.stage_bytes)
                self._copy(buffer, "unmasked", cta.landed, masks)
                yield cta.landed.ended(masks)
                yield from buffer.read("ab", "unmasked")
                buffer.parts, masks = dict.fromkeys("ab", use), masks + 1
                self._tell_leader(cta, full, lap)
            else:
                self._tell_leader(cta, full, lap, 1, self.c.cluster_size * self.c.stage_bytes * (cta is self.leader))
                yield
                self._copy(buffer, use, full, lap)
        yield from self.flush(cta.empty, len(steps))

    def _copy(self, buffer, use, barrier, phase):
        for name, operand in self.c.operands.items():
            self.machine.copy(buffer, name, use, barrier, phase, operand["panels"] * operand["panel_bytes"])

    def flush(self, ring, uses):
        for use in range(uses, uses + len(ring)):
            lap, index = divmod(use, len(ring))
            yield ring[index].ended(lap - 1)

    def multiply(self):
        use = 0
        for number, tile in enumerate(self.tiles):
            turn, index = divmod(number, self.c.accumulators)
            yield self.leader.drained[index].ended(turn - 1)
            for step in range(len(tile)):
                lap, stage = divmod(use, self.c.stages)
                yield self.leader.full[stage].ended(lap)
                self.issued.append(self._mma(stage, use, index, number if step + 1 == len(tile) else None))
                self.issued.append(self._commit([cta.empty[stage] for cta in self.ctas], lap))
                use += 1
            self.issued.append(self._commit([cta.summed[index] for cta in self.ctas], turn))
        yield from self.flush(self.leader.drained, len(self.tiles))

    def _mma(self, stage, use, index, finished_tile):
        for cta in self.ctas:
            cta.accumulators[index].parts["sums"] = None
            yield from cta.stages[stage].read("ab", use)
            cta.accumulators[index].parts["sums"] = finished_tile

    def _commit(self, barriers, phase):
        yield
        for barrier in barriers:
            self.machine.later(barrier.arrive, phase)

    def tensor_cores(self):
        while self.issued or self.working:
            yield lambda: self.issued or not self.working
            if self.issued:
                yield from self.issued.popleft()

    def write(self, cta):
        for number in range(len(self.tiles)):
            turn, index = divmod(number, self.c.accumulators)
            yield cta.summed[index].ended(turn)
            yield from cta.accumulators[index].read(["sums"], number)
            self._tell_leader(cta, self.leader.drained[index], turn, 32)
