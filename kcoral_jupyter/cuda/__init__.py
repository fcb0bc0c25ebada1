"""`%%kcoral_cuda`: CUDA C++ to a cubin, and the cubin's kernels as values that can be launched."""
