"""The worker: a real ipykernel, which also syncs variables and files with the notebook.

`cell` has the steps of a cell, `notebook` answers calls, and `channel` is its end of the link. A
feature's own code for the worker is in that feature's folder, as in `files.worker`.
"""
