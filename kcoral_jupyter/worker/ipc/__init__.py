"""What the server and its workers must agree on: the command line, and the output pipe."""
