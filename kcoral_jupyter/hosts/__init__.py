"""Reach a machine, and give it what the notebook has.

`launchers` has one module for each URL scheme. `bootstrap` runs on an ssh host before anything of
ours is installed there. `packages` keeps the worker's packages the same as the notebook's.
"""
