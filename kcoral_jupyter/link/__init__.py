"""What travels between notebook, server and worker, from the bottom up.

    packets     typed messages, and the protocol's number
    replay      numbers packets, and sends them again after a reconnect
    streams     many streams over those packets, with flow control. Its essay explains the link
    blocking    streams for threads, which wait
    transfer    an RPC and its payload on a stream
    rpc         the RPCs themselves

Three things make a large RPC fast. `dedup` leaves out what the worker's `upload_cache` has.
`compression` applies zstd while the link is slower than 250 MB/s, to chunks whose sample shrinks.
`shared_memory` passes chunks from worker to server without a socket, or with the embedded server
from worker to notebook. The sockets belong to `client.connection` and `worker.server_socket`.
"""
