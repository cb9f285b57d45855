"""Draws the random suite's shapes from the linear layers in layers.csv.

A row there is a whole layer, with gate and up fused, and q, k and v too. `split` is the dimension that tensor
parallelism divides, and `ranks` lists the numbers of ranks that are used. Those leave out each shard that the cost
model is fitted to, or that an earlier row gives.
"""

import csv
import random
from pathlib import Path
from typing import NamedTuple

COUNT = 200
MOST_ROWS = 16384

# About 3 ms a call on an H100, and 1 GiB in bf16. Larger shapes would take most of a run's time.
_MOST_FLOPS = 2**41
_MOST_ELEMENTS = 2**29


class Weight(NamedTuple):
    name: str
    n: int
    k: int

    @property
    def most_rows(self) -> int:
        by_memory = (_MOST_ELEMENTS - self.n * self.k) // (self.n + self.k)
        return min(MOST_ROWS, _MOST_FLOPS // (2 * self.n * self.k), by_memory)


def weights() -> list[Weight]:
    with Path(__file__).with_name("layers.csv").open(encoding="utf-8", newline="") as file:
        return [_shard(row, int(ranks)) for row in csv.DictReader(file) for ranks in row["ranks"].split()]


def drawn(seed: int) -> list[tuple[int, Weight]]:
    """Distinct pairs of an M and a weight, by rising M.

    Each M comes from its own equal stretch of the logarithmic scale, so that every seed fills the bands alike.
    """
    uniform = random.Random(seed).random  # the one method whose sequence Python keeps between releases
    pool, found = weights(), list[tuple[int, Weight]]()
    for index in range(COUNT):
        m = int((MOST_ROWS + 1) ** ((index + uniform()) / COUNT))
        while len(found) == index:  # only the weight is drawn again, or large Ms would be too rare
            weight = pool[int(uniform() * len(pool))]
            if m <= weight.most_rows and (m, weight) not in found:
                found.append((m, weight))
    return found


def _shard(row: dict[str, str], ranks: int) -> Weight:
    n, k = (int(row[letter]) // (ranks if row["split"] == letter else 1) for letter in "nk")
    return Weight(row["model"] + f"-tp{ranks}" * (ranks > 1) + f".{row['layer']}", n, k)
