"""What the commands say, above all about input that is hostile, huge or repeated."""

import json
import time

import pytest

import jitgemm
from jitgemm.cli import main
from tests.unit.arrays import integers

PROBLEM = '[[problem]]\nshape = "8x64x64"\n'
HUGE = {
    "dotted key": PROBLEM + ".".join("a" * 30_000) + " = 1",
    "quoted dotted key": PROBLEM + " . ".join(['"a"'] * 30_000) + " = 1",
    "dotted table": "[" + ".".join("a" * 30_000) + "]",
    "many keys": "".join(f"a{number}.b.c.d = 1\n" for number in range(500_000)),
    "deep keys": PROBLEM + "dtype" + ".a" * 3000 + " = 1",
    "deep tables": PROBLEM + "dtype = " + "{a.a.a.a.a.a.a.a.a.a.a.a.a.a.a = " * 200 + "1" + "}" * 200,
    "deep lists": PROBLEM + "dtype = " + "[" * 3000 + "]" * 3000,
    "long number": PROBLEM + "sm_count = 0x" + "f" * 5000,
    "long dtype": PROBLEM + f'dtype = "{"x" * 100_000}"',
    "long list": PROBLEM + f"tile = {[1] * 100_000}",
    "long field": PROBLEM + "x" * 100_000 + " = 1",
    "long field twice": PROBLEM + f"[{'x' * 100_000}]\n" * 2,
    "long shape": f'[[problem]]\nshape = "{"1" * 100_000}"',
    "long name": PROBLEM + f'name = "{"x" * 100_000}"\nstages = 4000',
    "long path": f'[[model]]\nconfig = "{"x" * 100_000}"',
    "long model": f'[[model]]\nconfig.model_type = "{"x" * 100_000}"',
}


def warm(tmp_path, text, *flags, name="input.toml"):
    (tmp_path / name).write_text(text)
    return main(["warm", "--target", "h100", "--manifest", str(tmp_path / name), *flags])


@pytest.mark.parametrize("kind", HUGE)
def test_a_huge_manifest_gets_a_quick_and_short_refusal(cache_dir, tmp_path, capsys, kind):
    start = time.process_time()
    assert warm(tmp_path, HUGE[kind], "--dry-run") == 2
    assert time.process_time() - start < 2
    assert 0 < len(capsys.readouterr().err) < 1500


@pytest.mark.parametrize("fault", ["", "stages = 4000"])
def test_a_name_is_printed_as_text(cache_dir, tmp_path, capsys, fault):
    warm(tmp_path, PROBLEM + f'name = "\\u001b[2J :smile: [red]"\n{fault}', "--dry-run")
    assert "\\x1b[2J :smile: [red]" in "".join(capsys.readouterr())


def test_a_recording_that_repeats_one_line_names_one_problem(cache_dir, tmp_path, capsys):
    line = '\ufeff{"jitgemm_recording": 1, "shape": "8x64x64"}\n'
    assert warm(tmp_path, line * 150_001, "--dry-run", "--json", name="calls.jsonl") == 0
    assert len(json.loads(capsys.readouterr().out)["problems"]) == 1


def test_check_names_every_layer_that_lacks_a_kernel(fake_compiler, tmp_path, capsys):
    layers = {"first": "8x64x64", "twin": "8x64x64", "wider range": "1-8x64x64", "warm": "8x128x64"}
    jitgemm.warm(layers["warm"], target="h100")
    text = "".join(f'[[problem]]\nname = "{name}"\nshape = "{shape}"\n' for name, shape in layers.items())
    assert warm(tmp_path, text, "--check", "--json") == 1
    rows = json.loads(capsys.readouterr().out)["problems"]
    assert [row["name"] for row in rows if row["missing"]] == ["first; twin", "wider range"]


@pytest.mark.parametrize(("grow", "advice"), [((0, 1, 0), "'mn'"), ((0, 0, 1), "'mk'"), ((1, 0, 0), None)])
def test_a_size_that_keeps_changing_gets_one_hint(gpu, caplog, grow, advice):
    for step in range(12):
        m, n, k = (64 + 8 * step * each for each in grow)
        jitgemm.linear(integers(m, k), integers(n, k))
    hints = [message for message in caplog.messages if "dynamic=" in message]
    assert [f"dynamic={advice}," in hint for hint in hints] == [True] * bool(advice)


def test_doctor_reports_what_a_miss_does(no_gpu, monkeypatch, capsys):
    for value, status, words in (("error", "ok", "raises MissError"), ("never", "failed", "JITGEMM_ON_MISS must be")):
        monkeypatch.setenv("JITGEMM_ON_MISS", value)
        main(["doctor", "--json"])
        (finding,) = [each for each in json.loads(capsys.readouterr().out) if each["check"] == "misses"]
        assert (finding["status"], words in finding["detail"]) == (status, True)


def test_explain_takes_the_named_cards_bandwidth(fake_compiler):
    problem = jitgemm.Problem(1, 8192, 8192)
    assert "at least 28.0 us" in str(jitgemm.explain(problem, target="h200"))
    assert "at least 40.1 us" in str(jitgemm.explain(problem, target="h100"))


def test_listings_take_filters_and_a_limit(fake_compiler, capsys):
    def listed(*command):
        assert main([*command, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    configs = ["configs", "--target", "h100", "--shape", "16x4096x4096"]
    assert listed(*configs, "--limit", "3") == listed(*configs)[:3]
    assert {each["split_k"] for each in listed(*configs, "--filter", "SPLIT-K 2")} == {2}
    jitgemm.warm(["1-64x7168x64", "8x128x64"], target="h100")
    assert {each["about"]["problem"]["n"] for each in listed("cache", "ls", "--filter", "7168 64")} == {7168}
    assert len(listed("cache", "ls", "--limit", "2")) == 2
    assert main(["cache", "ls", "--limit", "0"]) == 2
