"""From arrays and options to a prepared launch, and the fast path of a call that repeats."""
