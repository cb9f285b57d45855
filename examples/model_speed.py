"""Times whole `transformers` models before and after `convert`, in one process, and prints the results as JSON.

    decode   Llama-3-8B under CUDA graphs at batch 1 and 32: plain and lossless weights
    experts  Qwen3-30B-A3B, cut to 8 layers: eager `generate` at batch 32, and a prefill. The stock time is that
             of the faster of transformers' default and its `grouped_mm`
    train    A step of a Llama of width 1024 and of one of width 4096, with fused AdamW

The weights are random, and the models take turns. Each result also gives the relative distance of the converted model's
logits or gradients from the stock model's. Needs torch, transformers and 60 GB of GPU memory, or little with --small.
Run it as `python -m examples.model_speed`.
"""

import argparse
import contextlib
import copy
import functools
import gc
import json
import statistics
import sys
import time
import traceback
from pathlib import Path

import torch
import transformers

from examples.llama_decode import LLAMA_3_8B, PROMPT_TOKENS, Decoder, distance, random_model
from jitgemm.integrations.torch import convert, coverage

LLAMA = LLAMA_3_8B | {"num_hidden_layers": 32, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
NARROW_LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 4}
QWEN3_MOE = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
QWEN3_MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
QWEN3_MOE |= {"num_hidden_layers": 8, "vocab_size": 151936}
SMALL = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
SMALL |= {"num_hidden_layers": 2, "vocab_size": 512}

# Beyond rounding, which random weights and a router's near ties magnify.
MOST_DISTANCE = 0.25


def twin(stock):
    return copy.deepcopy(stock, {id(each): each for each in stock.parameters()})


def converted_twin(stock, **options):
    """Shares the weights, unless it packs them. Each kernel is compiled by its first call, which is not timed."""
    return convert(twin(stock), warm=False, **options)


def seconds(work):
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def median_seconds(works, rounds):
    for work in works:
        work()
    return [statistics.median(each) for each in zip(*(map(seconds, works) for _ in range(rounds)), strict=True)]


def result(work, stock_seconds, our_seconds, model, apart, **details):
    times = {"stock_ms": round(1e3 * stock_seconds, 3), "jitgemm_ms": round(1e3 * our_seconds, 3)}
    table = coverage(model)
    shares = {note: round(sum(row.share for row in table.rows if note in row.note), 4) for note in ("fused", "packed")}
    checks = {"coverage": round(table.share, 4), **shares, "distance": round(apart, 4)}
    return {"work": work, **details, **times, "speed_up": round(stock_seconds / our_seconds, 3), **checks}


@torch.no_grad()
def decode(changes):
    stock, steps = random_model(transformers.LlamaConfig(**LLAMA | changes)), 16 if changes else 64
    models = {pack or "plain": converted_twin(stock, pack=pack, constant_b=True) for pack in (None, "lossless")}
    for batch in (1, 32):
        prompt = torch.randint(stock.config.vocab_size, (batch, PROMPT_TOKENS), device="cuda")
        decoders = [Decoder(model, prompt, steps) for model in (stock, *models.values())]
        tokens, logits = decoders[0].decode()
        rates = zip(*([each.tokens_per_second() for each in decoders] for _ in range(5)), strict=True)
        stock_step, *our_steps = (batch / statistics.median(each) for each in rates)
        for (weights, model), decoder, step in zip(models.items(), decoders[1:], our_steps, strict=True):
            apart = distance(decoder.decode(forced=tokens)[1], logits)
            yield result("decode", stock_step, step, model, apart, batch=batch, weights=weights)


@torch.no_grad()
def experts(changes):
    stock = random_model(transformers.Qwen3MoeConfig(**QWEN3_MOE | changes))
    # As it comes, `generate` decodes with "batched_mm", which copies an expert's weights for each of its tokens.
    models = {"default": stock, "grouped_mm": twin(stock), "jitgemm": converted_twin(stock)}
    models["grouped_mm"].set_experts_implementation("grouped_mm")
    models["grouped_mm"]._optimize_model_for_decode = contextlib.nullcontext
    prompts, long = (torch.randint(stock.config.vocab_size, shape, device="cuda") for shape in ((32, 16), (4, 1024)))
    lengths = {"max_new_tokens": 24, "min_new_tokens": 24, "do_sample": False, "pad_token_id": 0}
    works = {
        "generate": (
            prompts,
            lambda model: model.generate(prompts, attention_mask=torch.ones_like(prompts), **lengths),
        ),
        "prefill": (long, lambda model: model(long, logits_to_keep=1)),
    }
    for name, (ids, work) in works.items():
        *times, our_time = median_seconds([functools.partial(work, model) for model in models.values()], 7)
        theirs, ours = (model(ids, logits_to_keep=1).logits.float() for model in (stock, models["jitgemm"]))
        each_way = {way: round(1e3 * each, 3) for way, each in zip(models, times, strict=False)}
        details = {"tokens": list(ids.shape), "stock_ms_by_experts": each_way}
        yield result(name, min(times), our_time, models["jitgemm"], distance(ours, theirs), **details)


def train(changes):
    for sizes, layers in ((NARROW_LLAMA, 8), (LLAMA, 2)):
        config = transformers.LlamaConfig(**sizes | {"num_hidden_layers": layers, "vocab_size": 32000} | changes)
        stock = random_model(config).train()
        models = stock, convert(copy.deepcopy(stock), warm=False)
        ids = torch.randint(config.vocab_size, (4, 1024), device="cuda")
        grads = []
        for model in models:
            model(ids, labels=ids, use_cache=False).loss.backward()
            grads.append(torch.cat([each.grad.flatten() for each in model.model.layers[0].parameters()]).float())
        times = median_seconds([training_steps(model, ids, 3) for model in models], 25)
        details = {"width": config.hidden_size, "layers": config.num_hidden_layers, "tokens": list(ids.shape)}
        yield result("train", *(each / 3 for each in times), models[1], distance(grads[1], grads[0]), **details)


def training_steps(model, ids, count):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def steps():
        for _ in range(count):
            optimizer.zero_grad()
            model(ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()

    return steps


@torch.no_grad()
def text(checkpoint):
    """Not timed. Greedy text may part at a near tie, so the logits are held to fp32's too."""
    stock = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16).to("cuda")
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    prompt = tokenizer("The capital of France is", return_tensors="pt").to("cuda")
    ids = stock.generate(**prompt, max_new_tokens=32, do_sample=False)
    exact = copy.deepcopy(stock).float()(ids).logits
    for pack in (None, "lossless"):
        model = converted_twin(stock, pack=pack)
        ours = model.generate(**prompt, max_new_tokens=32, do_sample=False)
        errors = {name: distance(each(ids).logits, exact) for name, each in (("stock", stock), ("jitgemm", model))}
        texts = {"text": tokenizer.decode(ours[0]), "same_text": torch.equal(ours, ids)}
        yield {"work": "text", "pack": pack, **texts, "from_fp32": errors, "distance": errors["jitgemm"]}


def main():
    works = {each.__name__: each for each in (decode, experts, train)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", nargs="*", choices=works, default=list(works))
    parser.add_argument("--small", action="store_true", help="toy sizes")
    parser.add_argument("--checkpoint", help="a small model's folder, whose text is compared too")
    parser.add_argument("--output", type=Path, help="a file for the JSON, which is rewritten after each result")
    arguments = parser.parse_args()
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    report = {"gpu": torch.cuda.get_device_name(), **versions, "results": [], "failed": []}

    def save():
        if arguments.output:
            arguments.output.write_text(json.dumps(report, indent=2))

    chosen = [works[name](SMALL if arguments.small else {}) for name in arguments.work]
    for work in [*chosen, *[text(arguments.checkpoint)] * bool(arguments.checkpoint)]:
        try:
            for each in work:
                print(each, file=sys.stderr)
                report["results"].append(each)
                save()
        except Exception:  # the other works still run
            traceback.print_exc()
            report["failed"].append(work.__name__)
            save()
        gc.collect()
        torch.cuda.empty_cache()
    print(json.dumps(report, indent=2))
    if report["failed"]:
        raise SystemExit(f"failed: {', '.join(report['failed'])}")
    if not all(each["distance"] < MOST_DISTANCE for each in report["results"]):
        raise SystemExit("a converted model's results are too far from the stock model's")


if __name__ == "__main__":
    main()
