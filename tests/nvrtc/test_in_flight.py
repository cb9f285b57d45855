"""Before 13.3, NVRTC may reuse a register that a wgmma is still reading. The kernels that decode must be safe."""

from itertools import product

import pytest

from jitgemm import Config, Problem
from jitgemm.spec.packing import ACTIVATIONS, PACKED_FORMATS
from tests.configs import flawless, kernel_for, kernel_set, sampled
from tests.nvrtc.in_flight import batches, overwrites

# A tile, a warp tile and split_k, for each way through the main loop.
MODES = {
    "overlaps": ((64, 128, 128), (64, 64, 128), 1),
    "plain": ((40, 128, 256), (40, 64, 128), 2),
    "scales_sums": ((16, 64, 512), (16, 64, 256), 1),
}
WAYS = [
    (format, mode)
    for format, known in PACKED_FORMATS.items()
    for mode in MODES
    if mode != "scales_sums" or known.unscaled_instructions
]
CASES = [(*way, dtype) for way, dtype in product(WAYS, ACTIVATIONS)]
IN_TURN = [(*way, ACTIVATIONS[index % 2]) for index, way in enumerate(WAYS)]


def assert_safe(sass, kernel):
    code = sass(kernel.build.compile().code)
    assert overwrites(code) == [], kernel.name
    assert set(batches(code)) == {4 if kernel.constants["decoding"].overlaps else 8}, f"{kernel.name} is serialised"


@pytest.mark.parametrize(("format", "mode", "dtype"), sampled(CASES, quick=IN_TURN))
def test_no_register_is_written_while_a_wgmma_reads_it(sass, format, mode, dtype):
    tile, warp_tile, split_k = MODES[mode]
    config = Config(kernel="wgmma", tile=tile, warp_tile=warp_tile, split_k=split_k)
    # An odd number of blocks, so that a slice may have none in the last step.
    kernel = kernel_for(Problem(64, 4096, 4224, dtype, b_format=format), config=config)
    decoding = kernel.constants["decoding"]
    assert (decoding.overlaps, decoding.scales_sums) == (mode == "overlaps", mode == "scales_sums")
    assert_safe(sass, kernel)


@pytest.mark.lengthy
@pytest.mark.parametrize("format", PACKED_FORMATS)
def test_nor_in_the_kernels_that_the_planner_chooses(sass, format):
    kernels = [each for each in kernel_set(Problem(1, 6144, 4096, b_format=format)) if not each.copies]
    decoding = [each for each in kernels if each.traits.b_format]
    assert decoding
    for kernel in decoding[::3]:
        assert_safe(sass, kernel)


def test_a_kernel_that_loses_its_waits_is_caught(sass):
    tile, warp_tile, split_k = MODES["overlaps"]
    config = Config(kernel="wgmma", tile=tile, warp_tile=warp_tile, split_k=split_k)
    code = sass(flawless(kernel_for(Problem(64, 4096, 4096, b_format="int4"), config=config)))
    assert overwrites(code.replace("gsb0, 0x0", "gsb0, 0x1"))


FIRST = "HGMMA.64x16x16.F32.BF16 R24, R48, gdesc[UR20], R24"
LAST = f"{FIRST}, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x0"
WRITE = "LOP3.LUT R51, R2, 0xf000f, R3, 0xea, !PT"


def listing(*lines):
    """As nvdisasm prints it."""
    numbered = enumerate((*lines, "EXIT"))
    return "\n".join(line if line.endswith(":") else f"   /*{16 * i:04x}*/   {line} ;" for i, line in numbered)


UNSAFE = {
    "at once": (LAST, WRITE, WAIT),
    "only through a back-edge": (".L_x_0:", WRITE, WAIT, LAST, "@P0 BRA `(.L_x_0)", WAIT),
    "a branch round the wait": (LAST, "@P0 BRA `(.L_x_0)", WAIT, ".L_x_0:", WRITE),
    "a branch not taken": (LAST, "@P0 BRA `(.L_x_0)", WRITE, ".L_x_0:", WAIT),
    "a branch on an operand": (LAST, "BRA !P1, `(.L_x_0)", WRITE, ".L_x_0:", WAIT),
    "out of line": (LAST, "@P0 BRA `(.L_x_1)", ".L_x_0:", WAIT, "EXIT", ".L_x_1:", WRITE, "BRA `(.L_x_0)"),
    "through a table": (LAST, 'BRXU UR4 -0x20 (*"BRANCH_TARGETS .L_x_0,.L_x_1"*)', ".L_x_0:", WAIT, ".L_x_1:", WRITE),
    "in a call": (LAST, "CALL.REL.NOINC `(f)", WAIT, "EXIT", "f:", WRITE, "RET.REL.NODEC R2 `(k)"),
    "after a return": ("CALL.REL.NOINC `(f)", WRITE, "EXIT", "f:", LAST, "RET.REL.NODEC R2 `(k)"),
    "an exit not taken": (LAST, "@P0 EXIT", WRITE),
    "a guarded wait": (LAST, f"@P0 {WAIT}", WRITE),
    "a wait that leaves one in flight": (LAST, "WARPGROUP.DEPBAR.LE gsb0, 0x1", WRITE),
    "a wait before the commit": (FIRST, WAIT, WRITE),
}
SAFE = {
    "after the wait": (LAST, WAIT, WRITE),
    "a loop that waits first": (".L_x_0:", WAIT, WRITE, LAST, "@P0 BRA `(.L_x_0)", WAIT),
    "jumped over": (LAST, "BRA `(.L_x_0)", WRITE, ".L_x_0:", WAIT),
    "after an exit": (LAST, "EXIT", WRITE),
    "committed by a later one": (FIRST, LAST.replace("R48", "R56"), WAIT, WRITE),
    "a from shared memory": (LAST.replace("R48, ", ""), WRITE),
}


@pytest.mark.parametrize("name", UNSAFE | SAFE)
def test_the_checker_follows_the_control_flow(name):
    found = overwrites(listing(*(UNSAFE | SAFE)[name]))
    assert [WRITE in writer for _, writer in found] == [True] * (name in UNSAFE)


@pytest.mark.parametrize(
    ("instruction", "writes"),
    [
        ("@!P0 MOV R48, RZ", True),
        ("SHFL.IDX PT, R49, R0, RZ, 0x1f", True),
        ("LOP3.LUT P0, R50, R2, 0x1, RZ, 0xc0, !PT", True),
        ("LDS.128 R45, [R2]", True),
        ("LDS.64 R47, [R2]", True),
        ("LDSM.16.M88.4 R45, [R2]", True),
        ("IMAD.WIDE.U32 R47, R2, R3, RZ", True),
        ("CS2R R47, SRZ", True),
        ("HGMMA.64x64x16.F32.BF16 R24, gdesc[UR4], R24", True),
        ("MOV R52, R48", False),
        ("LDS.128 R44, [R48]", False),
        ("STS [R48], R49", False),
        ("ISETP.NE.AND P0, PT, R48, RZ, PT", False),
        ("R2UR UR48, R48", False),
    ],
)
def test_the_checker_knows_which_registers_an_instruction_writes(instruction, writes):
    assert bool(overwrites(listing(LAST, instruction, WAIT))) == writes


def test_the_checker_refuses_a_jump_that_it_cannot_follow():
    with pytest.raises(AssertionError, match="cannot follow"):
        overwrites(listing(LAST, "BRX R2 -0x20", WAIT))


def test_serialised_wgmmas_are_told_from_a_batch():
    assert batches(listing(FIRST, FIRST, LAST, WAIT)) == [3]
    assert batches(listing(LAST, WAIT, LAST, WAIT, LAST, WAIT)) == [1, 1, 1]
