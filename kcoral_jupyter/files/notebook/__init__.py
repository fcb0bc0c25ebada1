"""The notebook's half of file sync: the exchanges, the magics, and what the user is told."""
