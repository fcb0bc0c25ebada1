"""The notebook's folder and the worker's, kept in step for the files that cells name."""
