"""Lets these tests, which were written for Hopper, exercise the tcgen05 family on a B200."""

from dataclasses import replace

import pytest

from jitgemm import Config
from jitgemm.kernels import tcgen05
from jitgemm.planning import resolve, verdict
from tests.conftest import forget


def counterpart(config, traits):
    """The tcgen05 config that is most like a wgmma one. Any cluster becomes a pair."""
    along_m, along_n = config.cluster or (1, 1)
    ctas, swap_ab = min(2, along_m * along_n * (config.split_k or 1)), bool(config.swap_ab)
    m, n, depth = config.tile or (128, 128, 64)
    k_major = traits.layout_a == "row" if swap_ab else traits.layout_b == "col"
    unit = ctas * (16 if k_major else 64)
    columns = min(256, -(-(m if swap_ab else n) // unit) * unit)
    depth = min(depth, 128)  # so that two stages always fit
    return Config(
        kernel="tcgen05",
        tile=(columns, 128, depth) if swap_ab else (128, columns, depth),
        cluster=(1, ctas) if swap_ab else (ctas, 1),
        stages=2 if config.stages == 2 else None,
        swap_ab=swap_ab,
    )


def is_for_hopper(config):
    return config.kernel == "wgmma" or (not config.kernel and config.tile and config.swap_ab is not None)


def stand_in_for_wgmma(patch):
    """Enables the family, and gives each forced wgmma config its counterpart. A test that has none is skipped."""

    def kernels_for(problem, target, options, original=resolve.kernels_for):
        if verdict.applies_to(target) and options.config and is_for_hopper(options.config):
            if refusal := tcgen05.refusal(problem.traits, target):
                pytest.skip(refusal)
            options = replace(options, config=counterpart(options.config, problem.traits))
        return original(problem, target, options)

    patch.setenv("JITGEMM_TCGEN05", "1")
    patch.setattr(resolve, "kernels_for", kernels_for)
    forget()
