"""What the plugins for vLLM and SGLang share. docs/serving.md describes them."""
