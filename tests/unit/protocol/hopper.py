"""The protocol of templates/wgmma: two producers, the scale warp, multicast, staggering, and split-K's inbox."""

from types import SimpleNamespace

from tests.unit.protocol import Barrier, Buffer, Cta, Machine


class Hopper:
    """One cluster, with the constants that the template is rendered from."""

    def __init__(self, constants, seed):
        self.c = c = SimpleNamespace(**constants)
        self.machine = Machine(seed)
        self.roles = [SimpleNamespace(**role) for role in c.roles]
        self.warps = 4 * c.warpgroups
        count = self.machine.random.randint(1, 3) + 3 * bool(c.lead)  # only some tiles are staggered
        self.tiles = [self._tile(self.machine.random) for _ in range(count)]
        self.ctas = [Cta(rank, c.stages, c.full_arrivals, c.empty_arrivals) for rank in range(c.cluster_size)]
        for cta in self.ctas:
            cta.inbox = Buffer("an inbox")
            cta.inbox_full = Barrier(cta, "inbox_full", 1)
            cta.inbox_empty = Barrier(cta, "inbox_empty", c.inbox_arrivals)
            cta.turns = [Barrier(cta, "a stagger barrier", 8) for _ in range(c.warpgroups)]

    def run(self):
        for cta in self.ctas:
            actors = [self.produce(cta, "a"), self.produce(cta, "b")]
            actors += [self.produce_scales(cta)] * (self.c.scaling == "block")
            for actor in actors + [self.consume(cta, warp) for warp in range(self.warps)]:
                self.machine.start(actor, cta)
        self.machine.run()

    def _tile(self, random):
        """Its steps of K, and for each row of `a` and column of `b` in the cluster, the slices that hold any lines."""

        def slices(operand, count):
            most = count * operand["sharers"]
            live = random.choice((most, random.randint(1, most))) if operand["trimmed"] else most
            return [range(min(operand["sharers"], live - i * operand["sharers"])) for i in range(count)]

        operands = {name: slices(self.c.operands[name], n) for name, n in zip("ab", self.c.cluster, strict=True)}
        return SimpleNamespace(steps=random.randint(0, 3 * self.c.stages * self.c.split_k), **operands)

    def _uses(self, cta):
        """For each tile, the numbers of this CTA's uses of the ring."""
        part, first = self.roles[cta.rank].k, 0
        for tile in self.tiles:
            steps = tile.steps * (part + 1) // self.c.split_k - tile.steps * part // self.c.split_k
            yield tile, range(first, first + steps)
            first += steps

    def _slices(self, cta, tile, name):
        role = self.roles[cta.rank]
        return tile.a[role.m] if name == "a" else tile.b[role.n]

    def _ranks(self, mask):
        return [cta for cta in self.ctas if mask >> cta.rank & 1]

    def produce(self, cta, name):
        role, operand = self.roles[cta.rank], self.c.operands[name]
        mine, receivers = (role.n, role.a_receivers) if name == "a" else (role.m, role.b_receivers)
        size = operand["panels"] * operand["slice_lines"] * 128
        for tile, uses in self._uses(cta):
            slices = self._slices(cta, tile, name)
            for use in uses:
                lap, stage = divmod(use, self.c.stages)
                yield cta.empty[stage].ended(lap - 1)
                cta.full[stage].arrive(lap, expect=size * len(slices))
                yield
                for other in self._ranks(receivers) if mine in slices else ():
                    self.machine.copy(other.stages[stage], (name, mine), use, other.full[stage], lap, size)
        if name == "a" and self.c.multicast:
            for use in range(uses.stop, uses.stop + self.c.stages):
                lap, stage = divmod(use, self.c.stages)
                yield cta.empty[stage].ended(lap - 1)

    def produce_scales(self, cta):
        def land(use, lap, stage):
            cta.stages[stage].parts["scales"] = use
            cta.full[stage].arrive(lap, 32)

        for _, uses in self._uses(cta):
            for use in uses:
                lap, stage = divmod(use, self.c.stages)
                yield cta.empty[stage].ended(lap - 1)
                cta.stages[stage].parts["scales"] = None
                self.machine.later(land, use, lap, stage)

    def consume(self, cta, warp):
        def release(use, parts):
            lap, stage = divmod(use, self.c.stages)
            yield from cta.stages[stage].read(parts, use)
            for sender in self._ranks(self.roles[cta.rank].senders):
                sender.empty[stage].arrive(lap)

        lag = 0 if self.c.promotes else 1  # the plain main loop keeps one stage in flight
        group, turn = warp // 4, 0
        for number, (tile, uses) in enumerate(self._uses(cta)):
            parts = [(name, each) for name in "ab" for each in self._slices(cta, tile, name)]
            parts += ["scales"] * (self.c.scaling == "block")
            staggers = self.c.lead and self.is_long_enough_to_stagger(uses) and number + 1 < len(self.tiles)
            for use in uses:
                lap, stage = divmod(use, self.c.stages)
                waits = staggers and group > 0 and use == uses.stop - self.c.lead
                if waits:
                    yield from release(use - 1, parts)
                    cta.turns[group].arrive(turn)
                    yield cta.turns[group].ended(turn)
                yield cta.full[stage].ended(lap)
                cta.stages[stage].check(parts, use)
                if staggers and group + 1 < self.c.warpgroups and use == uses[-1]:
                    cta.turns[group + 1].arrive(turn)
                if use - lag in uses and not waits:
                    yield from release(use - lag, parts)
            turn += bool(staggers)
            if uses and lag:
                yield from release(uses[-1], parts)
            if self.c.split_k > 1:
                yield from self.reduce(cta, warp, number)

    def reduce(self, cta, warp, number):
        c, part, step = self.c, self.roles[cta.rank].k, self.c.cluster[0] * self.c.cluster[1]
        partners, size = self.ctas[cta.rank % step :: step], c.inbox_slot_bytes // self.warps
        yield cta.inbox_empty.ended(number - 1)
        for owner in partners[: c.owners]:
            if owner is not cta:
                self.machine.copy(owner.inbox, (part, warp), number, owner.inbox_full, number, size)
                yield
        if part >= c.owners:
            return
        if warp == 0:
            cta.inbox_full.arrive(number, expect=(c.split_k - 1) * c.inbox_slot_bytes)
        yield cta.inbox_full.ended(number)
        yield from cta.inbox.read([(other, warp) for other in range(c.split_k) if other != part], number)
        for partner in partners if self.has_a_tile_after(number) else ():
            partner.inbox_empty.arrive(number)

    def is_long_enough_to_stagger(self, uses):
        return len(uses) > self.c.stages

    def has_a_tile_after(self, number):
        return number + 1 < len(self.tiles)
