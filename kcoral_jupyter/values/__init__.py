"""Objects to bytes and back.

Each type belongs to a `Kind`, which says what its objects are made of, and how to build one or
refill one in place. `kinds` finds the kind of a type, and `pickling` puts the kinds to work.
"""
