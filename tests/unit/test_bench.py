import json

import pytest

from jitgemm import Config
from jitgemm.cli import main
from jitgemm.spec.config import chosen_fields
from jitgemm.tuning import report
from jitgemm.tuning.suites import Case, suites
from tools.measure_configs import WEIGHTS


@pytest.fixture
def saved(tmp_path):
    config = Config(kernel="wgmma", tile=(16, 64, 128))
    shape = {"suite": "decode", "name": "o", "n": 64, "k": 64, "dtype": "bf16", "config": chosen_fields(config)}
    rows = [shape | {"m": m, "jitgemm_us": us, "cublas_us": 8.0, "default_us": 2.0} for m, us in ((1, 2), (9, 16))]
    path = tmp_path / "results.json"
    path.write_text(json.dumps({"gpu": "H100", "shapes": rows}), encoding="utf-8-sig")
    return path


def test_saved_results_are_summed_up_and_drawn_with_no_gpu(saved, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    again, plot = tmp_path / "again.json", tmp_path / "speed.svg"
    assert main(["bench", "--load", str(saved), "--save", str(again), "--plot", str(plot)]) == 0
    assert "9x64x64" in capsys.readouterr().out
    summary = json.loads(again.read_text())["suites"]["decode"]
    assert summary == pytest.approx({"geomean": 2**0.5, "worst": 0.5, "best": 4, "over_default": 8**0.5})
    assert "1.41x" in plot.read_text()


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"gpu": 1, "shapes": []}', '{"gpu": 1, "shapes": [{"m": 1}]}'])
def test_another_file_is_refused_by_name(saved, capsys, text):
    saved.write_text(text)
    assert main(["bench", "--load", str(saved)]) == 2
    assert "results.json" in capsys.readouterr().err


@pytest.mark.parametrize(("flag", "name"), [("--plot", "speed.gif"), ("--save", "missing/results.json")])
def test_a_bad_destination_is_refused_before_the_race(tmp_path, capsys, flag, name):
    assert main(["bench", flag, str(tmp_path / name)]) == 2
    assert name[-4:] in capsys.readouterr().err


def test_the_cost_model_is_fitted_to_no_weight_that_it_is_judged_on():
    judged = {(case.n, case.k) for cases in suites().values() for case in cases}
    assert len(suites()["unseen"]) == 30
    assert not judged & set(WEIGHTS)
