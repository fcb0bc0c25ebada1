"""What the server and its workers must agree on: the command line, and the output pipe."""

JOB_REQUEST = "request"
"""The file in which the server leaves a detached job for its worker."""
