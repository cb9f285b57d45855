"""The tcgen05 kernels compile without spills, to the instructions that they should use."""

import re
from dataclasses import replace

import pytest

from jitgemm import Config, Problem
from tests.configs import flawless, kernel_for
from tests.nvrtc.test_kernels import LAYER, VARIANTS
from tests.trial import tcgen05_trial

FORCED = Config(kernel="tcgen05")


# The quick ones have each form, each way of storing, and groups along K.
@pytest.mark.parametrize("subject", tcgen05_trial(quick_variants=(0, 1, 3, 4, 8)))
def test_the_machine_code_is_what_the_config_says(sass, subject):
    problem, config, ctas, dynamic = subject
    kernel = kernel_for(problem, "b200", config=config, dynamic=dynamic)
    code, pair = sass(flawless(kernel)), ".2CTA" * (ctas == 2)
    assert re.findall(r"UTCHMMA\S*", code) == [f"UTCHMMA{pair}"] * (config.tile[2] // 16)
    assert set(re.findall(r"UTCBAR\S*", code)) == {"UTCBAR.2CTA.MULTICAST" if pair else "UTCBAR"}
    assert set(re.findall(r"UTMALDG\S*", code)) == {f"UTMALDG.3D{pair}", *["UTMALDG.3D"] * (problem.grouping == "k")}
    assert f"LDTM.x{kernel.constants['staging'].width}" in code
    assert ("UTMASTG" in code) == (problem.traits.align_out == 16)
    assert code.index("ACQBULK") < code.index("UTCATOMSWS")  # the wait for the previous kernel, and the allocation
    assert set(re.findall(r"cta_group::(\d)", kernel.build.render())) == {str(ctas)}
    assert "UTCATOMSWS.AND" in code  # the deallocation
    # Waits that empty the L1 would throw away what the epilogue has prefetched.
    assert bool(re.search(r"TRYWAIT.*\n.*CCTL\.IVALL", code)) == (ctas == 2 and problem.grouping == "k")


@pytest.mark.lengthy
@pytest.mark.parametrize("swap_ab", [False, True])
@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_the_planners_choice_under_each_epilogue_and_layout(variant, swap_ab):
    flawless(kernel_for(replace(LAYER, **variant), "b200", config=replace(FORCED, swap_ab=swap_ab)))


@pytest.mark.parametrize("c_dtype", [pytest.param(None, marks=pytest.mark.lengthy), "fp32"])
def test_the_fullest_epilogues(c_dtype):
    fields = {"grouping": "offsets", "scaling": "row", "bias_dtype": "fp32", "activation": "gelu", "c_dtype": c_dtype}
    flawless(kernel_for(replace(LAYER, **fields), "b200", config=replace(FORCED, swap_ab=False), dynamic="mnk"))


def test_the_debug_build_and_k_of_zero():
    kernel = kernel_for(Problem(512, 512, 0), "b200", config=FORCED)
    flawless(replace(kernel, constants=kernel.constants | {"trace_sms": True}))
