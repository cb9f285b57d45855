"""The kinds of layer that `convert` takes. `survey` finds them in a model, with the problems that each calls."""
