"""The IPython extension: `%%kcoral`, and the hooks around each local cell."""
