"""The worker: a real ipykernel, with a desk at which it deals with the notebook."""
