"""What sessions need from the place where workers run, and this machine as such a place."""
