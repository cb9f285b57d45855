"""`Program`, with the real compiler, and a driver that notes what it is asked to launch."""

import ctypes
import re
import struct
import types

import numpy as np
import pytest

import jitgemm
from examples import rmsnorm
from jitgemm import Program, TensorMap
from jitgemm.cli import main
from jitgemm.gpu import driver
from jitgemm.gpu.lifetimes import keeper
from tests.conftest import forget
from tests.processes import CHECKOUT
from tests.unit.fake_driver import OK, FakeDriver, launch_attributes

FILL = "__global__ void fill(float* x, int count) { x[count] = {{ value }}; }"
EVERY_KIND = """
struct alignas(64) Map { char bytes[128]; };
struct Pair { int x, y; };
struct Opaque;
enum Mode { OFF, ON };
__global__ void take(const float* __restrict__ x, Opaque* any, volatile int* flags, const uint4* vectors, short small,
                     unsigned count, float f, double d, bool on, Mode mode, Pair pair,
                     const __grid_constant__ Map map) {}
"""
FORMATS = (*"QQQQhIfd?i", "ii", "Q")


class Recorder(FakeDriver):
    formats = ("Q", "i")

    def cuLibraryLoadData(self, cubin, *options):
        self._kernels.append(types.SimpleNamespace(cubin=cubin))
        return OK, len(self._kernels)

    def cuLibraryGetKernel(self, library, name):
        assert name + b"\0" in self._kernels[library - 1].cubin
        return super().cuLibraryGetKernel(library, name)

    def cuTensorMapEncodeTiled(self, dtype, rank, address, extents, strides, box, steps, interleave, swizzle, *rest):
        self.map = [[int(value) for value in values] for values in (extents, strides, box)], swizzle.name[-4:]
        return super().cuTensorMapEncodeTiled(dtype, rank, address, [*extents, 1], [*strides, 16], box)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        assert config.sharedMemBytes <= self._kernels[int(function) - 1].smem_limit[self.device]
        places = zip(self.formats, (ctypes.c_void_p * len(self.formats)).from_address(parameters), strict=True)
        values = [x for form, at in places for x in struct.unpack(form, ctypes.string_at(at, struct.calcsize(form)))]
        grid, block = (tuple(getattr(config, f"{part}Dim{axis}") for axis in "XYZ") for part in ("grid", "block"))
        seen = {"grid": grid, "block": block, "values": values, "stream": int(config.hStream), "device": self.device}
        self.launches.append(types.SimpleNamespace(**seen, **launch_attributes(config)))
        return (OK,)


@pytest.fixture
def gpu(monkeypatch):
    fake = Recorder()
    monkeypatch.setattr(driver, "bindings", lambda: fake)
    forget()
    yield fake
    keeper.release_finished()
    forget()


def fill(value=1):
    return Program(FILL, "fill", constants={"value": value})


def every_kind(gpu):
    gpu.formats = FORMATS
    x = gpu.array(np.zeros((6, 16), np.float32))
    arrays = [x, None, gpu.array(np.zeros(4, np.int32)), x]
    return [*arrays, -3, np.int64(2**32 - 1), 0.5, 2, np.True_, 1, struct.pack("ii", 7, 8), TensorMap(x, (2, 8), 32)]


def test_a_program_is_compiled_once_for_its_constants_and_target(cache_dir):
    first, again = fill().compile("h100"), fill(np.int64(1)).compile("h200")
    assert (first.cached, again.cached, first.cubin[:4], first.arch) == (False, True, b"\x7fELF", "sm_90a")
    others = [fill(1.0).compile("h100"), fill().compile("a100")]
    assert len({first.key, again.key, *(each.key for each in others)}) == jitgemm.stats().compiles == 3


def test_a_change_to_any_include_wherever_it_lies_gives_a_new_kernel(cache_dir, tmp_path):
    files = {
        "own/main.cu": '{% from "../common/macros.j2" import twice %}\n#include "inner/a.h"\n'
        '{% include "x.cuh" if big else "y.cuh" %}\n__global__ void k(int* x) { *x = {{ twice("A + B + X") }}; }',
        "common/macros.j2": "{% macro twice(x) %}2 * ({{ x }}){% endmacro %}",
        "own/inner/a.h": '#pragma once\n#include "b.h"\nconstexpr int A = 2, TABLE[1][1] = {{1}};',
        "own/inner/b.h": "constexpr int B = 2;",
        "own/x.cuh": "constexpr int X = 200;",
        "own/y.cuh": "",
    }

    def compiled(folder, edited=None, saved=str.encode):
        for name, text in files.items():
            (path := tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(saved(text.replace("2", "3") if name == edited else text))
        return Program(tmp_path / folder / "own/main.cu", "k", constants={"big": True}).compile("h100")

    cubins = {compiled("first", name).cubin for name in (None, "common/macros.j2", "own/inner/b.h", "own/x.cuh")}
    assert len(cubins) == 4
    assert compiled("moved", saved=lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")).cached


def test_an_error_names_the_users_own_line(tmp_path):
    (tmp_path / "part.cuh").write_text("{# note #}\n{% if true %}\nint f() { return {{ 1 }} + lost; }\n{% endif %}\n")
    declarations = "{% for i in range(9) %}\nint x{{ i }}();\n{% endfor %}\n"
    (tmp_path / "k.cu").write_text(declarations + '{% include "part.cuh" %}\n__global__ void k() { gone(); }')
    with pytest.raises(jitgemm.CompileError) as caught:
        Program(tmp_path / "k.cu", "k").compile("h100")
    errors = re.findall(r'(\S+): error: identifier "(\w+)"', str(caught.value))
    assert errors == [("part.cuh(3)", "lost"), ("k.cu(5)", "gone")]
    assert "int x8();" in caught.value.source


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n\n" + FILL.replace("value", "v"), r"<source>\(3\): 'v' is undefined; the constants are \['value'\]"),
        ("\n{% if %}", r"<source>\(2\): Expected an expression"),
        ("{{ value // 0 }}", r"<source>\(1\): ZeroDivisionError"),
        ('{% include "other.cuh" %}', "no file 'other.cuh' to include; if it exists, give the source as a Path"),
        ("#include <cuda_bf16.h>\n" + FILL, "none of the CUDA toolkit's"),
        ('#include "here.h"\n' + FILL, "Only headers beside the source"),
        (FILL.replace("fill", "full"), "fill, must name one __global__ function"),
    ],
)
def test_a_mistake_in_the_source_is_named(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here.h").write_text("")
    with pytest.raises(jitgemm.CompileError, match=message):
        Program(source, "fill", constants={"value": 1}).compile("h100")


@pytest.mark.parametrize(
    ("arguments", "constants", "message"),
    [
        (("kernel.cu", "k"), None, "give a file as a pathlib.Path"),
        ((CHECKOUT / "absent.cu", "k"), None, "cannot read .*No such file"),
        ((FILL, "fill); int x = (1"), None, "entry must be the name"),
        ((FILL, "fill"), {"value": [object()]}, "constant value holds a value of type object"),
        ((FILL, "fill"), [1], "constants must map names"),
    ],
)
def test_a_mistake_in_the_arguments_is_named(arguments, constants, message):
    with pytest.raises(jitgemm.Error, match=message):
        Program(*arguments, constants=constants)


def test_arguments_arrive_as_the_kernel_declares_them(gpu):
    x, _, flags, *_ = arguments = every_kind(gpu)
    Program(EVERY_KIND, "take").launch(*arguments, grid=(2, 3), block=(8, 4, 2), stream=77)
    (launch,) = gpu.launches
    assert launch.values == [x.pointer, 0, flags.pointer, x.pointer, -3, 2**32 - 1, 0.5, 2.0, True, 1, 7, 8, x.pointer]
    assert (launch.grid, launch.block, launch.stream, launch.pdl, flags.stream) == ((2, 3, 1), (8, 4, 2), 77, False, 77)
    assert gpu.map == ([[16, 6], [64], [8, 2]], "_32B")


@pytest.mark.parametrize(
    ("index", "wrong", "message"),
    [
        (0, lambda gpu: gpu.array(np.zeros(4, np.float16)), "0 of take points to float32, but the array is float16"),
        (0, lambda gpu: np.zeros(4, np.float32), "on the CPU"),
        (0, lambda gpu: 1.5, "must be an integer"),
        (2, lambda gpu: gpu.array(np.zeros(4, np.int32), device=1), r"on GPUs \[0, 1\]"),
        (3, lambda gpu: 4, "aligned to 16 bytes"),
        (4, lambda gpu: 2**15, "at most 32767"),
        (4, lambda gpu: gpu.array(np.zeros(4, np.int32)), "int16 and no pointer"),
        (5, lambda gpu: -1, "at least 0"),
        (5, lambda gpu: 1.0, "must be an integer"),
        (6, lambda gpu: 1e39, "must fit in float32"),
        (6, lambda gpu: None, "pass a real number"),
        (10, lambda gpu: b"four", "a struct of 8 bytes"),
        (10, lambda gpu: every_kind(gpu)[-1], "needs a struct of 128 bytes"),
        (11, lambda gpu: TensorMap(gpu.array(np.zeros((4, 5), np.float32)), (1, 4)), "multiples of 16 bytes"),
        (11, lambda gpu: TensorMap(every_kind(gpu)[0], (2, 16), 32), "within the swizzle"),
        (slice(11, None), lambda gpu: [], r"takes 12 arguments \(float32\*, .*\), not 11"),
    ],
)
def test_an_argument_that_does_not_fit_is_refused_before_the_launch(gpu, index, wrong, message):
    arguments = every_kind(gpu)
    arguments[index] = wrong(gpu)
    with pytest.raises(jitgemm.Error, match=message):
        Program(EVERY_KIND, "take").launch(*arguments, block=32)
    assert gpu.launches == []


@pytest.mark.parametrize(
    ("cluster", "sm_count", "ctas"),
    [(1, None, 264), (1, 132, 264), (1, 1, 1), (2, 7, 6), (4, None, 240), (4, 131, 128)],
)
def test_a_persistent_launch_keeps_to_the_gemms_rule(gpu, cluster, sm_count, ctas):
    gpu.ctas_per_sm = 2
    fill().launch(gpu.array(np.zeros(4, np.float32), device=1), 0, block=32, cluster=cluster, sm_count=sm_count)
    assert [(each.grid, each.cluster, each.device) for each in gpu.launches] == [((ctas, 1, 1), cluster, 1)]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"grid": (3, 3), "sm_count": 8}, "9 CTAs could take more SMs than sm_count=8"),
        ({"cluster": 4, "sm_count": 3}, "use a smaller cluster"),
        ({"grid": 3, "cluster": 2}, "must be a multiple of cluster"),
        ({"block": (64, 32)}, "at most 1024"),
        ({"cluster": 16}, "at most 8"),
        ({"shared_bytes": 300_000}, "at most 232448"),
    ],
)
def test_a_shape_that_cannot_run_is_refused_before_any_compile(gpu, shape, message):
    with pytest.raises(jitgemm.ArgumentError, match=message):
        fill(5).launch(None, 0, **{"block": 32} | shape)
    assert jitgemm.stats().compiles == 0


def test_each_launch_has_its_own_values_and_room_for_its_shared_memory(gpu):
    program = fill()
    for count, shared_bytes in enumerate((0, 100_000, 0, 60_000, 100_000)):
        program.launch(None, count, grid=count, block=32, shared_bytes=shared_bytes)
    assert [each.values for each in gpu.launches] == [[0, count] for count in (1, 2, 3, 4)]


def test_a_frozen_process_launches_what_a_bundle_brought(gpu, cache_dir, tmp_path, monkeypatch):
    jitgemm.freeze()
    with pytest.raises(jitgemm.MissError, match=r"lacks the program fill.*compile\(\)"):
        fill().launch(None, 0, block=32)
    fill().compile()
    assert main(["cache", "export", str(tmp_path / "kernels.zip")]) == 0
    monkeypatch.setenv("JITGEMM_CACHE_DIR", str(tmp_path / "elsewhere"))
    assert main(["cache", "import", str(tmp_path / "kernels.zip")]) == main(["cache", "ls"]) == 0
    fill().launch(None, 3, block=32)
    assert (gpu.launches[0].values, jitgemm.stats().compiles, jitgemm.stats().disk_hits) == ([0, 3], 1, 1)


def test_an_instance_of_a_template_in_a_namespace_can_be_the_entry(gpu):
    source = "namespace mine { template <class T> __global__ void fill(T* x, int count) {} }"
    Program(source, "mine::fill<double>").launch(gpu.array(np.zeros(1)), 4, block=32)
    assert gpu.launches[0].values[1] == 4


def test_the_tutorial_quotes_a_kernel_that_compiles_without_spills(caplog):
    assert (rmsnorm.program(7168).compile("h100").registers > 0, caplog.text) == (True, "")
    tutorial = (CHECKOUT / "docs/programs.md").read_text().partition("## Source")[0]
    quoted = "".join(re.findall(r"```cuda\n(.*?)```", tutorial, re.DOTALL)).splitlines()
    assert len(quoted) > 5
    assert set(quoted) <= set((CHECKOUT / "examples/rmsnorm.cu.j2").read_text().splitlines())


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("__global__ void other() {}", "must name one __global__ function"),
        ("__global__ void k(Unknown x) {}", r'<source>\(1\): error: identifier "Unknown"'),
        ("__global__ void k(int& x) {}", "must be values or pointers"),
        ('__global__ void k() { asm("mov.b64 %0, {%1, %2};"); }', "put a space after its brace"),
    ],
)
def test_an_error_is_about_the_users_source_alone(cache_dir, source, advice):
    with pytest.raises(jitgemm.CompileError, match=advice) as caught:
        Program(source, "k").compile("h100")
    assert "jitgemm_signature" not in str(caught.value)


def test_a_bool_renders_as_cuda_spells_it_and_an_architecture_is_a_target(cache_dir):
    assert "= true;" in fill(True).render()
    assert fill(True).compile("sm_90a").key == fill(True).compile("h100").key


def test_a_header_named_by_its_absolute_path_is_in_the_key_or_is_refused(cache_dir, tmp_path):
    header, kernel, keys = tmp_path / "h.h", "\n__global__ void k(int* x) { *x = V; }", set()
    for value in (1, 2):
        header.write_text(f"constexpr int V = {value};")
        keys.add(Program(f'#include "{header}"{kernel}', "k").compile("h100").key)
    assert len(keys) == 2
    for unseen in ('#include "{{ h }}"', '#define H "{{ h }}"\n#include H'):
        with pytest.raises(jitgemm.CompileError, match="write its whole name in quotes"):
            Program(unseen + kernel, "k", constants={"h": str(header)}).compile("h100")


def test_a_header_with_two_names_is_included_once(cache_dir, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "c.h").write_text("#pragma once\nstruct S { int x; };")
    (tmp_path / "sub/a.h").write_text('#include "../c.h"')
    (main := tmp_path / "k.cu").write_text(
        '#include "c.h"\n{% if true %}#include "sub/a.h"{% endif %}\n\n__global__ void k(S s) {}'
    )
    assert Program(main, "k").compile("h100").registers


def test_the_sources_macros_do_not_change_its_signature(gpu, cache_dir):
    macros = "".join(f"#define {name} long long\n" for name in ("T", "P", "size", "kind", "Element", "of"))
    program = Program(macros + "__global__ void k(T* x, int count) { *x = count; }", "k")
    memory = gpu.array(np.zeros(4))

    def typed(typestr):
        return types.SimpleNamespace(__cuda_array_interface__=memory.__cuda_array_interface__ | {"typestr": typestr})

    program.launch(typed("<i8"), 5, block=32)
    assert gpu.launches[-1].values[1] == 5
    with pytest.raises(jitgemm.ArgumentTypeError, match="points to int64, but the array is int16"):
        program.launch(typed("<i2"), 5, block=32)
    with pytest.raises(jitgemm.ArgumentError, match="takes arrays on the GPU"):
        program.launch(np.zeros(4, np.int64), 5, block=32)
