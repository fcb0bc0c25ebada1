"""Save a worker's values, and get them back after its end.

`checkpoint` is the format, `worker` writes and restores the files, and `recovery` merges a backup
into a worker that has gone on. `backups` and `carry_over` are the notebook's part.
"""
