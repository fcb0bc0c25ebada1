"""The IPython extension, and the commands that it shares with the proxy kernel."""
