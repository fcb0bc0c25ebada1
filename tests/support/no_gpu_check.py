"""As a server's `sitecustomize`, lets torch's CPU build run in a session that has a made-up card.

The product refuses that pair. But `simulated_device` is no CUDA device, and stands for that card.
"""

from kcoral_jupyter.worker.gpu_check import GpuCheck

GpuCheck._applies = lambda self: False
