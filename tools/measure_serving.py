"""Times vLLM's whole engine step with and without the plugin. It needs vLLM, and jitgemm installed beside it.

    python -m tools.measure_serving llama-3-8b llama-3-8b-awq,llama-3-8b-gptq qwen3-30b-a3b:stock:plugin

A model is served by stock vLLM and by the plugin. A bf16 one is also served `lossless`, and an int4 one with `marlin`.
Name contenders after colons to choose among those. Each has a process of its own.

Each argument is one race, of models with commas between. Its processes start together, and then take turns on the GPU,
round by round, so that drift hits all alike. So they must fit in its memory together.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tools.serving.models import MODELS

OFFLINE = {
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # its sweep takes minutes, and the first round compiles what is needed
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


def contenders(model: str) -> dict[str, dict[str, str]]:
    """Each with its environment variables."""
    found = {"stock": {"JITGEMM_PLUGIN": "0"}, "plugin": {"JITGEMM_PLUGIN": "1"}}
    if "quantization_config" not in MODELS[model]:
        found["lossless"] = found["plugin"] | {"JITGEMM_PLUGIN_PACK": "lossless"}
    elif "bits" in MODELS[model]["quantization_config"]:
        found["marlin"] = found["stock"] | {"VLLM_DISABLED_KERNELS": "MacheteLinearKernel,HummingLinearKernel"}
    return found


def environment_for(folder: Path, model: str, contender: str) -> dict[str, str]:
    """Also writes the model's config into `folder`."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(MODELS[model]))
    sampler = {} if importlib.util.find_spec("flashinfer") else {"VLLM_USE_FLASHINFER_SAMPLER": "0"}
    return {
        **os.environ,
        **OFFLINE,
        **sampler,
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        **contenders(model)[contender],
    }


class Child:
    def __init__(self, model: str, contender: str, batches: list[int], scratch: Path, logs: Path) -> None:
        self.result: dict[str, Any] = {"model": model, "contender": contender}
        self._log, folder = logs / f"{model}.{contender}.log", scratch / model / contender
        command = [sys.executable, "-m", "tools.serving.engine", str(folder), *map(str, batches)]
        environment = environment_for(folder, model, contender)
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
            )

    def reply(self, asks: bool) -> dict[str, float]:
        """Empty if the process has died, which the result then tells."""
        assert self.process.stdin
        assert self.process.stdout
        if asks and "error" not in self.result:
            print(file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            self.result["error"] = f"it died; see {self._log}"
        return json.loads(line or "{}")


def race(children: list[Child], rounds: int) -> list[dict[str, Any]]:
    for child in children:
        child.result |= child.reply(asks=False)
    times = [[child.reply(asks=True) for child in children] for _ in range(rounds)]
    for child, own in zip(children, zip(*times, strict=True), strict=True):
        child.result |= {name: round(statistics.median(each[name] for each in own), 3) for name in own[-1]}
    return [child.result for child in children]


def entrants(text: str) -> list[tuple[str, str]]:
    """Each model and contender of one race."""
    found = []
    for model, *chosen in (each.split(":") for each in text.split(",")):
        if model not in MODELS or not set(chosen) <= set(contenders(model)):
            raise argparse.ArgumentTypeError(f"{text!r} names a model or a contender that there is not")
        found += [(model, contender) for contender in chosen or contenders(model)]
    return list(dict.fromkeys(found))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("races", nargs="+", type=entrants, help=f"the models are {', '.join(MODELS)}")
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 32, 128])
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of these, in ms")
    parser.add_argument("--logs", type=Path, default=Path("serving-logs"), help="the folder for vLLM's own")
    parser.add_argument("--save", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args()
    arguments.logs.mkdir(parents=True, exist_ok=True)
    results = []
    for number, pairs in enumerate(arguments.races):
        with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as running:
            children = []
            for pair in pairs:
                children.append(child := Child(*pair, arguments.batch, Path(scratch), arguments.logs))
                running.callback(child.process.wait)
                running.callback(child.process.kill)
            results += (found := [each | {"race": number} for each in race(children, arguments.rounds)])
        print(*map(json.dumps, found), sep="\n", flush=True)
        if arguments.save:
            arguments.save.write_text("[\n" + ",\n".join(map(json.dumps, results)) + "\n]\n")
    return int(any("error" in result for result in results))


if __name__ == "__main__":
    sys.exit(main())
