"""`%%kcoral --background`: a cell that runs on while the notebook does other things.

`follower` shows its output, `local_cells` keeps other cells in order with it, and `worker` lends
them a turn. What such a cell may change is found in `namespace.write_sets`.
"""
