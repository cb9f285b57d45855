"""Multicast masks, slices and barrier counts."""

from collections import Counter

import pytest

from jitgemm import Problem
from jitgemm.kernels.cluster import roles
from jitgemm.kernels.wgmma.layout import Layout

CLUSTERS = [(m, n, k) for m in range(1, 9) for n in range(1, 9) for k in range(1, 9) if m * n * k <= 8]


def ranks(mask):
    return {rank for rank in range(16) if mask >> rank & 1}


def test_the_masks_of_a_2x2_cluster():
    assert [(role.m, role.n, role.a_receivers, role.b_receivers, role.senders) for role in roles(2, 2, 1)] == [
        (0, 0, 0b0101, 0b0011, 0b0111),
        (1, 0, 0b1010, 0b0011, 0b1011),
        (0, 1, 0b0101, 0b1100, 0b1101),
        (1, 1, 0b1010, 0b1100, 0b1110),
    ]


@pytest.mark.parametrize(("layout_a", "layout_b"), [("row", "col"), ("col", "row")])
@pytest.mark.parametrize(("along_m", "along_n", "split_k"), CLUSTERS)
def test_each_cta_receives_every_line_of_its_own_tiles_once(along_m, along_n, split_k, layout_a, layout_b):
    tile = (64 * along_n, 64 * along_m, 64 * along_m * along_n)
    traits = Problem(64, 64, 64, layout_a=layout_a, layout_b=layout_b).traits
    layout = Layout(traits, tile, (64, 64, tile[2]), (along_m, along_n), split_k, False, 2)
    cluster = roles(along_m, along_n, split_k)

    received = [Counter() for _ in cluster]
    for sender in cluster:
        for name, operand, position, part, mask in (
            ("a", layout.a, sender.m, sender.n, sender.a_receivers),
            ("b", layout.b, sender.n, sender.m, sender.b_receivers),
        ):
            lines = range(part * operand.slice_lines, (part + 1) * operand.slice_lines)
            for rank in ranks(mask):
                received[rank].update((name, position, sender.k, line) for line in lines)

    for role, lines in zip(cluster, received, strict=True):
        needed = [("a", role.m, role.k, line) for line in range(layout.a.lines)]
        needed += [("b", role.n, role.k, line) for line in range(layout.b.lines)]
        assert lines == Counter(needed)
        assert sum(getattr(layout, name).panels * 128 for name, *_ in lines) == layout.stage_bytes


@pytest.mark.parametrize(("along_m", "along_n", "split_k"), CLUSTERS)
def test_a_stage_is_refilled_only_after_every_warp_that_receives_it_has_arrived(along_m, along_n, split_k):
    layout = Layout(Problem(64, 64, 64).traits, (128, 64, 64), (64, 64, 64), (along_m, along_n), split_k, False, 2)
    cluster = roles(along_m, along_n, split_k)
    for rank, role in enumerate(cluster):
        arriving = {other for other, peer in enumerate(cluster) if rank in ranks(peer.senders)}
        assert arriving == ranks(role.a_receivers | role.b_receivers)
        assert layout.empty_arrivals == 8 * len(arriving)
