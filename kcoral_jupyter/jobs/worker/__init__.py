"""Run a program or a tool, which is all that a job's worker does."""
