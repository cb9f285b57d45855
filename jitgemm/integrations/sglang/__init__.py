"""The plugin for SGLang. docs/serving.md describes it."""
