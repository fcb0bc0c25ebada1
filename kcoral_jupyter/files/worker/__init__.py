"""The worker's half of file sync: the project's copy, its record, and git's view of it."""
