"""A `transformers` Llama decodes under CUDA graphs, from a frozen cache that was warmed with no GPU.

The architecture is Llama-3-8B's and the weights are random. Stock PyTorch and jitgemm share those weights and run the
same kind of graph, taking turns. Needs torch, transformers and 60 GB of GPU memory, or little with --small. Run it as
`python examples/llama_decode.py`.
"""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

import jitgemm
from jitgemm.integrations.torch import convert

LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "vocab_size": 128256}
SMALL = {"hidden_size": 1024, "intermediate_size": 1024, "num_attention_heads": 8, "vocab_size": 1024}
PROMPT_TOKENS, ROUNDS = 16, 5
HEADING = """\
                  Tokens per second                Relative distance between logits
Batch     stock   jitgemm     ratio    jitgemm, stock   stock, fp32   jitgemm, fp32"""


class Decoder:
    """Greedy decoding with a static KV cache, where each step is one replay of a graph."""

    def __init__(self, model, prompt, steps):
        self.model, self.prompt, self.steps = model, prompt, steps
        self.slots = torch.arange(PROMPT_TOKENS + steps, device=prompt.device)
        self.cache = StaticCache(config=model.config, max_cache_len=len(self.slots))
        self.token, self.position = prompt[:, :1].clone(), self.slots[:1].clone()
        self.prefill()
        self.step()  # cuBLAS sets itself up in its first call, which cannot be captured
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self.logits = self.step()
        self.graph = graph

    def forward(self, tokens, positions):
        logits = self.model(
            tokens,
            attention_mask=(self.slots <= positions[:, None]).expand(len(tokens), 1, -1, -1),
            position_ids=positions[None],
            cache_position=positions,
            past_key_values=self.cache,
            logits_to_keep=1,
        ).logits
        self.token.copy_(logits.argmax(-1))
        self.position.copy_(positions[-1:] + 1)
        return logits

    def prefill(self):
        self.cache.reset()
        self.forward(self.prompt, self.slots[:PROMPT_TOKENS])

    def step(self):
        return self.forward(self.token, self.position)

    def decode(self, forced=None):
        """The tokens that went in, and the logits that came out. `forced` keeps a near tie from changing the text."""
        self.prefill()
        tokens, logits = [], []
        for step in range(self.steps):
            if forced is not None:
                self.token.copy_(forced[:, step : step + 1])
            tokens.append(self.token.clone())
            self.graph.replay()
            logits.append(self.logits.clone())
        return torch.cat(tokens, 1), torch.cat(logits, 1).float()

    def tokens_per_second(self):
        self.prefill()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(self.steps):
            self.graph.replay()
        torch.cuda.synchronize()
        return len(self.prompt) * self.steps / (time.perf_counter() - start)


def warm_without_a_gpu(config, folder, target, max_tokens):
    """What a Docker build would do."""
    config.to_json_file(path := folder / "config.json", use_diff=False)
    command = [sys.executable, "-m", "jitgemm", "warm", "--target", target, "--model", path]
    subprocess.run(
        [*command, "--max-tokens", str(max_tokens)], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True
    )


def random_model(config):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return model


def distance(logits, reference):
    return ((logits - reference).norm() / reference.norm()).item()


@torch.no_grad()
def compare(stock_model, our_model, fp32_model, batch, steps):
    """Prints one row, and returns whether jitgemm's logits are about as near to fp32's as stock PyTorch's are."""
    prompt = torch.randint(stock_model.config.vocab_size, (batch, PROMPT_TOKENS), device="cuda")
    stock, ours = Decoder(stock_model, prompt, steps), Decoder(our_model, prompt, steps)
    tokens, stock_logits = stock.decode()
    _, our_logits = ours.decode(forced=tokens)
    exact = fp32_model(torch.cat([prompt, tokens], 1), use_cache=False, logits_to_keep=steps).logits
    stock_error, our_error = distance(stock_logits, exact), distance(our_logits, exact)

    rounds = [(stock.tokens_per_second(), ours.tokens_per_second()) for _ in range(ROUNDS)]
    stock_rate, our_rate = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{batch:>5}{stock_rate:>10.1f}{our_rate:>10.1f}{our_rate / stock_rate:>9.3f}x"
        f"{distance(our_logits, stock_logits):>18.2%}{stock_error:>14.2%}{our_error:>16.2%}"
    )
    return our_error < min(1.25 * stock_error, 0.2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a toy size")
    parser.add_argument("--layers", type=int, help="default: 32, or 2 with --small")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--steps", type=int, default=64, help="tokens to decode")
    parser.add_argument("--target", default="h100", help="the card that this runs on")
    arguments = parser.parse_args()
    config = LlamaConfig(
        **(SMALL if arguments.small else LLAMA_3_8B),
        num_hidden_layers=arguments.layers or (2 if arguments.small else 32),
        num_key_value_heads=8,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_theta=500000.0,
        architectures=["LlamaForCausalLM"],
        torch_dtype="bfloat16",
    )
    max_tokens = max(arguments.batch) * PROMPT_TOKENS

    with tempfile.TemporaryDirectory() as folder:
        os.environ["JITGEMM_CACHE_DIR"] = os.path.join(folder, "cache")
        warm_without_a_gpu(config, Path(folder), arguments.target, max_tokens)
        jitgemm.freeze()

        stock = random_model(config)
        twin = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})  # shares the weights
        ours = convert(twin, constant_b=True, max_tokens=max_tokens)
        fp32 = copy.deepcopy(stock).float()

        print(f"\n{config.num_hidden_layers} layers on an {torch.cuda.get_device_name()}\n")
        print(HEADING)
        accurate = [compare(stock, ours, fp32, batch, arguments.steps) for batch in arguments.batch]

    stats = jitgemm.stats()
    print(f"\nThis process read {stats.disk_hits} kernels from the cache and compiled {stats.compiles}.")
    if stats.compiles or not all(accurate):
        raise SystemExit("the cache was not enough" if stats.compiles else "jitgemm's logits are too far from fp32's")


if __name__ == "__main__":
    main()
