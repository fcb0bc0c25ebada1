"""The server, which runs no user code and never unpickles, and the workers that it starts."""
