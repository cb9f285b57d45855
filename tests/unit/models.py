"""models.json holds the weights that transformers builds for each config; tools/list_model_weights.py refreshes it."""

import json
from pathlib import Path

MODELS = json.loads((Path(__file__).parent / "models.json").read_text())
LLAMA = MODELS["llama-3-8b"]["config"]
