"""Programs and tools: work that gets a fresh worker, and the GPU to itself.

This part is optional. A notebook and its worker import nothing from here.
"""
