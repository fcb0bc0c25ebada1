"""The proxy kernel's command line, which users' kernelspecs name. See `notebook.proxy`."""
