"""The server, which runs no user code and never unpickles. It starts `kcoral_jupyter.worker`."""
