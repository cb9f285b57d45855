"""`explain` with the real compiler and disassembler."""

import json

import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.cli import main

EXPLAIN = ["explain", "--target", "h100", "--shape", "16x4096x4096"]


def test_registers_come_from_one_compile_and_then_from_the_cache(cache_dir):
    config = Config(kernel="wgmma", tile=(128, 256, 64), swap_ab=False)
    compiles = jitgemm.stats().compiles
    first, again = (jitgemm.explain(Problem(4096, 4096, 4096), target="h100", config=config) for _ in range(2))
    assert jitgemm.stats().compiles == compiles + 1
    assert first == again
    assert (first.registers, first.occupancy_limits) == (168, ("shared memory", "registers"))


@pytest.mark.parametrize(("form", "mark"), [("cuda", "__global__"), ("ptx", ".target sm_90a"), ("sass", "HGMMA")])
def test_show(capsys, form, mark):
    status = main([*EXPLAIN, "--show", form])
    code, errors = capsys.readouterr()
    if "SASS needs nvdisasm" in errors:
        pytest.skip("needs nvdisasm, from the [test] extra")
    assert status == 0
    assert mark in code
    assert "\0" not in code
    assert main([*EXPLAIN, "--show", form, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[form].rstrip() == code.rstrip()
