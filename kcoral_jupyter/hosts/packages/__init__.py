"""The packages of this Python: which there are, what their files are, and how to send one."""
