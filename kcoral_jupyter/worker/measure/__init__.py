"""`%%kcoral --time` and `--profile`."""
