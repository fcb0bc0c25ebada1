"""Keep two copies of one namespace in step. Both sides run this code, and take turns.

Read the essays at the top of these modules, in this order:

- `replica`: the turns, and what travels when.
- `table`: the status of each name and object, and its transitions.
- `identity`: why an alias survives a trip.
- `walk`: what a cell can reach, starting from the names that `analysis` finds in it.
- `values.class_replay`: how a class is made again.

A `Peer` is the state of sync with one other party. `ShellSync` ties the main one to an IPython
shell. There are no sockets here: a `delta` goes out as bytes and comes in as bytes.
"""
