"""What runs on an ssh host or a login node before anything of ours is installed there.

The notebook sends these modules as text. They use only the standard library, as of Python 3.6,
and import each other only as `from kcoral_jupyter.hosts.bootstrap.MODULE import NAME`.
"""

MODULES = (
    "messages", "room", "places", "login", "indexes", "get_uv", "installer", "private_env", "start",
)  # fmt: skip
"""Each module comes after the modules that it imports."""
