"""Keep two copies of one namespace in step. Both sides run this code, and take turns.

`reads` says what a cell can name, and `walk` what those names can reach. A `Replica` brings that
up to date before the cell, and reports what changed when the turn passes. `Side` ties a replica
to an IPython shell. There are no sockets here: parcels go out as bytes and come in as bytes.
"""
