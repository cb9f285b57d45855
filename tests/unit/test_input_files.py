"""Manifests, recordings and config.json as files: as people save them, and as they get them wrong."""

import json
import re
from pathlib import Path

import pytest

import jitgemm
from jitgemm.cli import main
from tests.processes import CHECKOUT
from tests.unit.commands import calls_in, listed
from tests.unit.models import LLAMA
from tests.unit.test_recording import LINE

RELEASED = Path(__file__).parent / "released" / "manifest" / "v1.toml"
PROBLEM = '[[problem]]\nshape = "1-64x4096x4096"\n'
CLEAN = {
    "a.toml": PROBLEM + 'dtype = "fp16"\nlayout_b = "row"\n',
    "config.json": json.dumps(LLAMA, indent=2),
    "calls": LINE,
}


def read(path, text, *flags):
    path.write_bytes(text.encode())
    return calls_in(path, *flags)


def test_a_released_manifest_opens(fake_compiler):
    (name, first), (_, second), (_, third), *model = listed(RELEASED)
    assert (name, first) == ("projections", "--shape allx6144x4096 --dtype fp16 --bias-dtype fp32")
    assert second.startswith("--shape 1-64x")
    assert third == (
        "--shape 16x512x256 --layout-b row --batch 4 --sm-count 112 --batch-invariant "
        "--kernel mma --tile 64x64x32 --warp-tile 32x32x32"
    )
    assert all(re.match(r"--shape 1-8x\S+ --dtype fp16", call) for _, call in model)
    assert {"1-8x768x256", "1-8x384x256"} <= {call.split()[1] for _, call in model}
    assert jitgemm.warm(RELEASED, target="h100").failed == 0


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n  " + text.replace("\n", "  \n\n").rstrip(),
        lambda text: (
            text.replace("x4096", " X 4096").replace("1-", " 1 - ").replace("x64", "\N{MULTIPLICATION SIGN}64")
        ),
        lambda text: text.replace("bfloat16", "BF16").replace("fp16", " Float16").replace('"row"', '"ROW"'),
        lambda text: text.replace("layout_b", "layout-b").replace("[[problem]]", "[problem]"),
    ],
)
def test_files_as_people_save_them_read_as_clean_ones(tmp_path, name, saved):
    assert read(tmp_path / name, saved(CLEAN[name])) == read(tmp_path / name, CLEAN[name])


def test_a_model_may_be_nested_a_folder_or_named_by_a_manifest(tmp_path, monkeypatch):
    (tmp_path / "my model").mkdir()
    clean = read(tmp_path / "my model" / "config.json", json.dumps(LLAMA))
    assert read(tmp_path / "nested", json.dumps({"model_type": "llava", "text_config": LLAMA})) == clean
    assert read(tmp_path / "a.toml", '[[model]]\nconfig = "my model"') == clean
    monkeypatch.setenv("HOME", str(tmp_path))
    assert read(tmp_path / "a.toml", '[[model]]\nconfig = "~/my model"') == clean
    assert calls_in(tmp_path / "my model") == clean
    assert len({jitgemm.warm(each, target="h100", dry_run=True) for each in (tmp_path / "my model", LLAMA)}) == 1


def test_the_manuals_examples_are_valid(tmp_path):
    manual = (CHECKOUT / "docs" / "warming.md").read_text()
    manifest, line = (manual.split(f"```{language}\n")[1].split("```")[0] for language in ("toml", "json"))
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama" / "config.json").write_text(json.dumps(LLAMA))
    assert (len(read(tmp_path / "a.toml", manifest, "--sm-count", "132")), len(read(tmp_path / "calls", line))) == (
        2 + 2 * (8 + 9),
        1,
    )
    assert {f"`{path.stem}`" in manual for path in CHECKOUT.glob("cache/manifests/*.toml")} == {True}


def test_the_nearest_setting_wins(tmp_path):
    text = 'out_dtype = "fp32"\nstages = 3\n' + PROBLEM + "stages = 4\n"
    calls = read(tmp_path / "a.toml", text, "--dtype", "fp16", "--out-dtype", "fp16", "--stages", "2")
    assert calls == ["--shape 1-64x4096x4096 --dtype fp16 --out-dtype fp32 --stages 4"]


def test_the_flags_reach_the_model(no_gpu, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    flags = ["--tp", "4", "--tp", "8", "--max-tokens", "2", "--dtype", "fp16", "--constant-b", "--sm-count", "132"]
    assert main(["warm", "--target", "h100", "--dry-run", "--json", "--model", str(tmp_path), *flags]) == 0
    rows = {row["name"]: row["flags"] for row in json.loads(capsys.readouterr().out)["problems"]}
    assert rows["qkv_proj (tp 4)"] == "--shape 1-2x1536x4096 --dtype fp16 --sm-count 132 --constant-b"
    assert "qkv_proj (tp 8)" in rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", "", "it is empty"),
        ("a.toml", "version = 1", "it names nothing"),
        (
            "a.toml",
            "[[problem]]\nshape = 1x2x3",
            "not valid TOML: Expected newline or end of document after a statement (at line 2",
        ),
        ("a.toml", "version = 2\nnew = 1\n" + PROBLEM, "version 2, but this release reads up to 1; upgrade"),
        ("a.toml", 'version = "one"\n' + PROBLEM, "version must be a whole number"),
        ("a.toml", PROBLEM.replace("problem", "problems"), "no field named 'problems'; did you mean problem?"),
        ("a.toml", 'problem = ["8x64x64"]', "[[problem]] 1: it must be a table"),
        ("a.toml", PROBLEM + "[[problem]]\nbatch = 2", "[[problem]] 2: shape is missing"),
        (
            "a.toml",
            PROBLEM + 'out_dtyp = "fp32"',
            "[[problem]] 1: there is no field named 'out_dtyp'; did you mean out_dtype?",
        ),
        ("a.toml", PROBLEM + 'dtype = "int4"', "[[problem]] 1: dtype is int4"),
        ("a.toml", PROBLEM + 'tf32 = "no"', "tf32 must be True or False"),
        ("a.toml", PROBLEM + 'tile = "big"', "tile must be whole numbers joined by x"),
        ("a.toml", PROBLEM + "batch = 0", "batch must be at least 1"),
        ("a.toml", PROBLEM + "split_k = 2\nsplit-k = 4", "spell the same field"),
        ("a.toml", PROBLEM + 'kernel = "wgmma"\ntile = "128x128x32"', "tile-depth"),
        ("a.toml", PROBLEM.replace("64x", "1000000000000x"), "M in shape must be at most"),
        ("a.toml", "[[problem]]\nshape = [8, 64, 64]", "shape must be MxNxK"),
        ("a.toml", '[[model]]\nconfig = "absent.json"', "absent.json: cannot read it: No such file"),
        ("a.toml", "[[model]]\ntp = 2", "[[model]] 1: config must be the path"),
        ("a.toml", PROBLEM.encode("utf-16"), "save it as UTF-8"),
        ("config.json", json.dumps(LLAMA)[:-1], "not valid JSON"),
        ("config.json", "[" * 100_000, "not valid JSON"),
        ("config.json", "[]", "must be a JSON object, not a list"),
        ("config.json", json.dumps(LLAMA | {"hidden_size": -1}), "hidden_size must be at least 1"),
        ("calls", LINE + LINE.replace(": 1", ": 2"), "line 2: its format is version 2"),
        ("calls", LINE + LINE.replace("}", ', "colour": 1}'), "line 2: there is no field named 'colour'"),
        ("calls", LINE + "8x64x64\n", "line 2: it is not valid JSON"),
        ("calls", LINE + "{}\n", 'line 2: it must be a JSON object with "jitgemm_recording"'),
        ("calls", LINE[:-3], "it holds no whole line"),
        ("weights", 2**24 + 1, "it is over 16 MB"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_file_exits_2_with_its_name_the_field_and_the_cause(
    no_gpu, tmp_path, cache_dir, capsys, name, content, message
):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else bytes(content))
    assert main(["warm", "--target", "h100", "--shape", "8x64x64", "--manifest", str(tmp_path / name)]) == 2
    error = capsys.readouterr().err
    assert name in error
    assert message in error
    assert not cache_dir.exists()


def test_warm_needs_an_input(capsys):
    assert main(["warm", "--target", "h100"]) == 2
    assert "--shape, --conv, --model or --manifest" in capsys.readouterr().err
