"""vLLM in a process of its own. It starts, and then answers each line on stdin with one round of timings."""

import itertools
import json
import math
import os
import random
import statistics
import sys
import time
from typing import Any
from unittest import mock

from tools.serving.models import fill

PROMPT, PREFILL, _STEPS, _WATCHED_STEPS, _TOKENS_PER_STEP, _BLOCK = 128, 2048, 64, 8, 8192, 16


class Engine:
    def __init__(self, folder: str, batches: list[int]) -> None:
        from vllm import LLM
        from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader
        from vllm.plugins import load_general_plugins

        self.routes: dict[int, Any] = {}  # the last expert layer's choices, by the number of tokens
        engine = self

        @register_model_loader("random")
        class Loader(DummyModelLoader):
            def load_weights(self, model: Any, model_config: Any) -> None:
                fill(model)

            def load_model(self, *arguments: Any, **keywords: Any) -> Any:
                began = time.perf_counter()
                engine.model = super().load_model(*arguments, **keywords)
                engine.load_seconds += time.perf_counter() - began
                engine.watch_routes()
                return engine.model

        began = time.perf_counter()
        load_general_plugins()
        self.load_seconds = time.perf_counter() - began
        blocks = max(max(batches) * (PROMPT + _STEPS + 32), PREFILL + 32) // _BLOCK + 8
        self.llm = LLM(
            folder,
            load_format="random",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_model_len=PREFILL + 16,
            max_num_seqs=max(batches),
            max_num_batched_tokens=_TOKENS_PER_STEP,
            # vLLM cannot measure free memory while other processes start.
            kv_cache_memory_bytes=4 << 30,
            num_gpu_blocks_override=blocks,
            gpu_memory_utilization=0.05,
            compilation_config={"cudagraph_capture_sizes": sorted(batches)},
        )
        self._engine = self.llm.llm_engine
        self._vocabulary = self._engine.model_config.get_vocab_size()
        self._random, self._ids = random.Random(0), itertools.count()

    def watch_routes(self) -> None:
        """A graph goes on writing a tensor that was kept when it was captured, so this adds no kernel."""
        import torch

        for router in [each.router for each in self.model.modules() if hasattr(each, "router")][-1:]:

            def select(*arguments: Any, stock: Any = router.select_experts, **keywords: Any) -> Any:
                weights, ids = stock(*arguments, **keywords)
                if torch.cuda.is_current_stream_capturing():  # vLLM's warm-up runs route one token many times
                    self.routes[len(ids)] = ids
                return weights, ids

            router.select_experts = select

    def submit(self, prompt_tokens: int, new_tokens: int) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        prompt = {"prompt_token_ids": self._random.choices(range(self._vocabulary), k=prompt_tokens)}
        options = {"ignore_eos": True, "detokenize": False, "output_kind": RequestOutputKind.FINAL_ONLY}
        sampling = SamplingParams(temperature=0, max_tokens=new_tokens, **options)
        self._engine.add_request(str(next(self._ids)), prompt, sampling)

    def drain(self) -> int:
        steps = 0
        while self._engine.has_unfinished_requests():
            self._engine.step()
            steps += 1
        return steps

    def watched_steps(self) -> list[list[Any]]:
        """Takes a few steps, and gives the events before and after each graph that they replay."""
        import torch

        spans, replay = [], torch.cuda.CUDAGraph.replay

        def timed(graph: Any) -> None:
            spans.append(span := [torch.cuda.Event(enable_timing=True) for _ in range(2)])
            span[0].record()
            replay(graph)
            span[1].record()

        with mock.patch.object(torch.cuda.CUDAGraph, "replay", timed):
            for _ in range(_WATCHED_STEPS):
                self._engine.step()
        return spans

    def decode_ms(self, batch: int) -> dict[str, float]:
        """A whole step, and the GPU's time in the model's graph, which a slow host does not change."""
        lead = batch * PROMPT // _TOKENS_PER_STEP + 16  # steps until every request is decoding
        for _ in range(batch):
            self.submit(PROMPT, lead + _STEPS + 4)
        for _ in range(lead - _WATCHED_STEPS):
            self._engine.step()
        spans = self.watched_steps()
        began = time.perf_counter()
        for _ in range(_STEPS):
            self._engine.step()
        elapsed = time.perf_counter() - began
        if not 0 < self.drain() <= lead:
            raise RuntimeError(f"{batch} requests did not decode together")
        graph = statistics.median(start.elapsed_time(end) for start, end in spans)
        return {f"decode {batch}": elapsed / _STEPS * 1e3, f"graph {batch}": graph}

    def prefill_ms(self) -> float:
        self.submit(PREFILL, 1)
        began = time.perf_counter()
        self.drain()
        return (time.perf_counter() - began) * 1e3

    def facts(self) -> dict[str, Any]:
        taken = [each.jitgemm for each in self.model.modules() if hasattr(each, "jitgemm")]
        packed = [weight.packed for each in taken for weight in each.weights if weight.packed]
        lossless = [each for each in packed if each.format == "lossless"]
        facts: dict[str, Any] = {"load_s": round(self.load_seconds, 2), "taken": len(taken)}
        if lossless:
            plain = sum(2 * math.prod(each.shape) for each in lossless)
            facts["bytes_saved"] = round(1 - sum(each.nbytes for each in lossless) / plain, 4)
        return facts


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to stdout
    folder, *rest = sys.argv[1:]
    batches = list(map(int, rest))
    engine = Engine(folder, batches)

    def one_round() -> dict[str, float]:
        times = {}
        for batch in batches:
            times |= engine.decode_ms(batch)
            if batch in engine.routes:
                times[f"experts {batch}"] = len(engine.routes[batch].unique())
        return times | {"prefill": engine.prefill_ms()}

    one_round()  # Triton and DeepGEMM compile some kernels on first use
    print(json.dumps(engine.facts()), file=replies)
    for _ in sys.stdin:
        print(json.dumps(one_round()), file=replies)


if __name__ == "__main__":
    main()
