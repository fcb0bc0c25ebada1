"""What travels between notebook, server and worker. No sockets and no IPython."""
