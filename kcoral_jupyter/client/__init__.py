"""A client of a server, as a notebook's session and a job both need one.

From the top down: `worker_client` runs cells and calls, `worker_events` has the one wait in which
all that arrives is handled, and `connection` owns the socket. `cancellation` escalates Stop.
"""

import logging

# A notebook's own `basicConfig(level=DEBUG)` must not fill its cells with our records.
logging.getLogger(__name__).setLevel(logging.CRITICAL)
logging.getLogger(__name__).addHandler(logging.NullHandler())
