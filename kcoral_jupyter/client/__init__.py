"""The notebook's end: reach a server, hold a session, run cells and move files."""
