"""Refreshes tests/unit/models.json: builds each config in transformers, with no memory, and lists its weights."""

import copy
import json
from pathlib import Path

import torch
import transformers

PATH = Path(__file__).parents[1] / "tests" / "unit" / "models.json"


def weights_of(fields: dict) -> list[str]:
    config = transformers.AutoConfig.for_model(**fields).get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return sorted(
        {
            "{}x{}".format(*weight.shape[-2:]) + "+bias" * (name.removesuffix("weight") + "bias" in parameters)
            for name, weight in parameters.items()
            if weight.ndim > 1 and "embed_tokens" not in name
        }
    )


if __name__ == "__main__":
    models = json.loads(PATH.read_text())
    entries = (
        f'  "{name}": {{\n    "config": {json.dumps(model["config"])},\n'
        f'    "weights": {json.dumps(weights_of(copy.deepcopy(model["config"])))}\n  }}'
        for name, model in models.items()
    )
    PATH.write_text("{\n" + ",\n".join(entries) + "\n}\n")
