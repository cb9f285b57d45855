"""jitgemm inside other frameworks. Each module imports its framework, so `import jitgemm` imports none of them."""
