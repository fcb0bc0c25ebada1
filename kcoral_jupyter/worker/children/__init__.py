"""Give the processes that a cell starts the project's modules and files, and the packages.

Only the worker can ask the notebook for anything. So a fork, a spawned process, a rank or the
Python of `!python train.py` asks the worker on a Unix socket. `VARIABLE` names a folder with:

    socket    one connection for each request, which is answered when the work is done
    view      the project's folders and import path, the packages on offer, and if there is a GPU
    fetching  exists while the worker serves a request, and so may be writing files of the project

A new Python loads `hooks` as it starts: through `site/sitecustomize.py`, which is on `PYTHONPATH`,
and in the private environment through a `.pth` file. These modules import little, for its sake.
"""

VARIABLE = "KCORAL_WORKER_SOCK"
