"""The "KCoral GPU" kernel: a proxy that speaks Jupyter's protocol, and runs nothing itself."""
