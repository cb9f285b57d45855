import json

import pytest

from jitgemm.cli import main


@pytest.mark.parametrize(
    "flags",
    [
        "--shape 200x1152x3584",
        "--shape 1x1001x520 --dtype fp16",
        "--suite swiglu --m 16",
        "--suite beside --m 256",
    ],
)
def test_autotuned_cublaslt_gives_the_right_result_and_is_timed(tmp_path, flags):
    path = tmp_path / "results.json"
    assert main(["bench", *flags.split(), "--rounds", "3", "--save", str(path)]) == 0
    (row,) = json.loads(path.read_text())["shapes"]
    assert row["missing"] == {}
    # A graph that had missed the launches would take next to no time.
    assert row["peers_us"]["autotuned cuBLASLt"] > 1
