"""Programs and tools: work that gets a fresh worker, and the GPU to itself."""
