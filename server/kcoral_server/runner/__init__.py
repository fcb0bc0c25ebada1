"""Start worker processes, in a sandbox if there is one.

`pool` chooses between a new worker and one of the `spares`. `spec_factory` says what a worker gets,
as a `spec`, and `process` is the server's end of a running worker.
"""
