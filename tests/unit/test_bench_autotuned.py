"""The whole of `jitgemm bench` on the fake driver, with a cuBLASLt that multiplies on the CPU, and set times."""

import contextlib
import ctypes
import json
from types import SimpleNamespace

import pytest

from jitgemm.bench.suites import Case, suites
from jitgemm.cli import main
from jitgemm.testing import timing

AUTOTUNED = "autotuned cuBLASLt"
NOT_SUPPORTED = 15
TRANSA, SM_COUNT_TARGET = 3, 15


class FakeCublasLt:
    """An algorithm is its index in `microseconds`, where None refuses to run. `work` gets each call's time."""

    def __init__(self, torch, work):
        self.torch, self.work, self.objects, self.alive = torch, work, [None], set()
        self.microseconds, self.error = [9.0, None, 5.0, 7.0], 1

    def functions(self, parameters):
        """Through C, so that the arguments must fit the declared types."""
        verbs = ("Create", "SetAttribute", "Destroy", "Heuristic", "Matmul")
        found = {name: getattr(self, next(filter(name.endswith, verbs))) for name in parameters}
        return {name: ctypes.CFUNCTYPE(ctypes.c_int, *parameters[name])(each) for name, each in found.items()}

    def Create(self, made, *arguments):
        made[0] = len(self.objects)
        self.alive.add(made[0])
        self.objects.append({"arguments": arguments})
        return 0

    def SetAttribute(self, handle, attribute, address, size):
        self.objects[handle][attribute] = int.from_bytes(ctypes.string_at(address, size), "little")
        return 0

    def Destroy(self, handle):
        self.alive.remove(handle)
        return 0

    def Heuristic(self, *arguments):
        *_, found, count = arguments
        count[0] = len(self.microseconds)
        for index in range(count[0]):
            found[index].algorithm[0] = index
        return 0

    def Matmul(self, handle, operation, alpha, a, of_a, b, of_b, beta, c, of_c, d, of_d, algorithm, *_):
        if (us := self.microseconds[algorithm[0][0]]) is None:
            return NOT_SUPPORTED
        left = self._matrix(a, of_a).T if self.objects[operation].get(TRANSA) else self._matrix(a, of_a)
        self._matrix(d, of_d).copy_(alpha[0] * self.error * left.float() @ self._matrix(b, of_b).float())
        self.work(us)
        return 0

    def _matrix(self, address, layout):
        data_type, rows, columns, pitch = self.objects[layout]["arguments"]
        memory = (ctypes.c_int16 * (pitch * columns)).from_address(address)
        dtype = {2: self.torch.float16, 14: self.torch.bfloat16}[data_type]
        return self.torch.frombuffer(memory, dtype=dtype).as_strided((rows, columns), (1, pitch))


@pytest.fixture
def bench(gpu, host_tensors, monkeypatch, tmp_path):
    """torch's cuBLAS takes 8 us. jitgemm takes `ours[0]` in the first race that it is in, and so on."""
    from jitgemm.bench import cublaslt, peers
    from jitgemm.cli import bench

    torch, work, path = host_tensors, [], tmp_path / "results.json"
    state = SimpleNamespace(library=FakeCublasLt(torch, work.append), ours=[4.0], rounds=[])

    class Graph:
        def capture_begin(self):
            work.clear()

        def capture_end(self):
            self.work = list(work)

        def replay(self):
            return self.work

    def timed_turns(replays, stream, calls, rounds, conditions):
        state.rounds.append(rounds)
        names = list(replays) * rounds
        ours = None if all(replay() for replay in replays.values()) else state.ours.pop(0)
        return names, [sum(replays[name]()) or 2 * ours for name in names]

    def cublas(*arguments):
        x = arguments[-1]
        x.out.copy_(x.a.float() @ x.b.float())
        work.append(8.0)

    def on_host(array):
        return torch.frombuffer((ctypes.c_int8 * array.shape[0]).from_address(array.pointer), dtype=torch.int8)

    def run(*flags):
        assert main(["bench", "--save", str(path), "--rounds", "5", *flags]) == 0
        state.saved = json.loads(path.read_text())
        return state.saved["shapes"][0]

    stand_ins = {
        "is_available": lambda: True,
        "synchronize": lambda: None,
        "CUDAGraph": Graph,
        "Stream": object,
        "stream": contextlib.nullcontext,
        "current_stream": lambda: SimpleNamespace(cuda_stream=0),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    functions = state.library.functions(cublaslt._PARAMETERS)
    monkeypatch.setattr(cublaslt, "_functions", lambda: functions)
    monkeypatch.setattr(torch, "from_dlpack", on_host)
    monkeypatch.setattr(timing, "_MOST_COPIES", 2)
    monkeypatch.setattr(timing, "_MOST_CALLS", 2)
    monkeypatch.setattr(timing, "timed_turns", timed_turns)
    monkeypatch.setattr(peers, "_cublas", cublas)
    monkeypatch.setattr(bench, "fetch_all", lambda builds: builds)
    monkeypatch.setattr(bench, "random_cases", lambda seed: [Case("random", "o", seed, 24, 40)])
    gpu.cuMemcpyDtoDAsync = gpu.cuMemcpyHtoDAsync
    state.run = run
    return state


@pytest.mark.parametrize(("shape", "dtype"), [("5x24x40", "bf16"), ("1x23x37", "fp16")])
def test_the_fastest_algorithm_that_runs_is_the_peer(bench, shape, dtype):
    row = bench.run("--shape", shape, "--dtype", dtype)
    assert (row["peers_us"], row["missing"]) == ({"cuBLAS": 8, AUTOTUNED: 5}, {})
    assert (row["peer"], row["speedup"], row["cublas_us"]) == (AUTOTUNED, 1.25, 8)
    assert len(bench.library.alive) == 1  # the handle


def test_a_gated_gemm_beside_held_sms_is_tuned_as_it_is_raced(bench, host_tensors, monkeypatch):
    from jitgemm.bench import programs, race
    from jitgemm.cli import bench as command

    def activate(activation, sums, out):
        gate, up = sums.float().chunk(2, -1)
        out.copy_(host_tensors.nn.functional.silu(gate) * up)

    held, case = [], Case("beside", "", 5, 32, 40, "bf16", activation="swiglu", held_sms=20)
    monkeypatch.setattr(command, "suites", lambda: suites() | {"beside": [case]})
    monkeypatch.setattr(race, "peers_of", lambda *_: {})
    monkeypatch.setattr(programs, "activate", activate)
    monkeypatch.setattr(programs, "holding", held.append)
    bench.ours = [10.0]  # a loss, which this suite does not race again
    assert bench.run("--suite", "beside")["peers_us"] == {AUTOTUNED: 5}
    assert held == [20, 20]
    assert [each[SM_COUNT_TARGET] for each in bench.library.objects[1:] if SM_COUNT_TARGET in each] == [112]


def test_torchs_choice_counts_where_it_is_faster(bench):
    bench.library.microseconds = [9.0]
    assert bench.run("--shape", "5x24x40")["peer"] == "cuBLAS"


@pytest.mark.parametrize(
    ("spoiled", "reason"),
    [({"error": 1.5}, "result is wrong"), ({"microseconds": [None]}, "none of the 1"), ({"microseconds": []}, "none")],
)
def test_a_wrong_or_refusing_cublaslt_is_missing(bench, spoiled, reason):
    vars(bench.library).update(spoiled)
    row = bench.run("--shape", "5x24x40")
    assert row["peer"] == "cuBLAS"
    assert reason in row["missing"][AUTOTUNED]


def test_other_dtypes_have_no_autotuned_peer(bench):
    row = bench.run("--shape", "5x24x40", "--dtype", "fp32")
    assert (list(row["peers_us"]), row["missing"]) == (["cuBLAS"], {})


@pytest.mark.parametrize(
    ("ours", "rounds", "first"), [([5.1], [5], None), ([6.25, 4.0], [5, 15], 0.8), ([6.25, 10.0], [5, 15], 0.8)]
)
def test_a_loss_is_raced_again_and_the_longer_race_counts(bench, ours, rounds, first):
    bench.ours = list(ours)
    row = bench.run("--suite", "random", "--seed", "7")
    assert (bench.saved["seed"], row["m"]) == (7, 7)
    assert (bench.rounds[1:], row["jitgemm_us"], row.get("first_speedup")) == (rounds, ours[-1], first)
