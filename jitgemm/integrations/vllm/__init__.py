"""The plugin for vLLM. docs/serving.md describes it."""
