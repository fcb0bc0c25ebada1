"""The notebook's side: its one `session`, the steps of a remote `cell`, and the magics.

There are two front ends. `magics` is the extension for a stock kernel, which keeps variables of its
own. `proxy` is the "KCoral GPU" kernel, which runs every cell on the worker.
"""
