"""Models that were warmed from their configs alone run on a GPU with compiling forbidden."""

import pytest

from tests.unit import test_warming_for_transformers as warming

test_a_family = warming.test_a_family_needs_the_warmed_kernels_and_no_others
test_packing = warming.test_b_format_stands_for_pack
test_an_fp8_checkpoint = warming.test_an_fp8_checkpoint


@pytest.fixture
def device(torch):
    return "cuda"
