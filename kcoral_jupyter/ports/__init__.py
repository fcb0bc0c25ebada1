"""`%kcoral_forward`: the laptop's `listeners`, and the `tunnel` that leads to the worker."""
