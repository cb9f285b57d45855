"""Runs vLLM's whole engine through a scenario, and saves the log-probabilities of what it generates.

python -m tests.servers.vllm_engine RESULT SCENARIO FIRST_MODEL SECOND_MODEL
"""

import sys

import torch
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

import jitgemm

PROMPTS = [[(7 * start + 11 * (step % 9)) % 500 for step in range(length)] for start, length in enumerate((3, 20, 70))]
ARGUMENTS = {
    "reload": {"enable_sleep_mode": True},
    "plain": {},
    "lora": {"enable_lora": True},
    "speculative": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}},
}


def generated(llm, prompts=PROMPTS, **options):
    """For each prompt: all the tokens, and the log-probabilities of every word at each new one."""
    words = llm.llm_engine.model_config.get_vocab_size()
    sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, detokenize=False, logprobs=words)
    found = []
    for result in llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False, **options):
        rows = [[step[word].logprob for word in range(words)] for step in result.outputs[0].logprobs]
        found.append(([*result.prompt_token_ids, *result.outputs[0].token_ids], torch.tensor(rows)))
    return found


def main(result, scenario, first, second):
    llm = LLM(
        first,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=128,
        max_num_seqs=8,
        max_logprobs=-1,
        kv_cache_memory_bytes=64 << 20,
        gpu_memory_utilization=0.01,
        compilation_config={"cudagraph_capture_sizes": [1, 4, 12]},
        **ARGUMENTS[scenario],
    )
    jitgemm.freeze()
    stages = {"first": generated(llm), "alone": generated(llm, PROMPTS[:1])}
    if scenario == "lora":
        stages["second"] = generated(llm, lora_request=LoRARequest("adapter", 1, second))
    if scenario == "reload":
        # vLLM checks that sleeping frees memory, which other processes on the GPU may take at once.
        sizes = torch.accelerator.get_memory_info()
        torch.accelerator.get_memory_info = lambda device=None: sizes
        llm.collective_rpc("reload_weights", kwargs={"weights_path": second})
        stages["second"] = generated(llm)
        llm.sleep(1)
        llm.wake_up()
        stages["second, woken"] = generated(llm)
        llm.sleep(2)
        llm.wake_up()
        llm.collective_rpc("reload_weights", kwargs={"weights_path": first})
        stages["first, woken"] = generated(llm)
    torch.save(stages, result)


if __name__ == "__main__":
    main(*sys.argv[1:])
