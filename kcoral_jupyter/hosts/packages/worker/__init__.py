"""Give the worker the notebook's packages: the same code, and only as it is needed."""
