"""`%%kcoral --ranks N`: one cell in several fresh processes, which form a process group."""
