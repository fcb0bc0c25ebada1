"""The worker: a real ipykernel, which also syncs variables and files with the notebook."""
