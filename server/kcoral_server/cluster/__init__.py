"""Placement on a Ray cluster.

    server ──── Ray ────▶ holder     an actor, which has the slot for as long as it lives
       │                    │ stdin
       └─── CURVE link ─── agent ─── keeper ─── worker

Ray carries only settings, public keys and lists of hardware. `placing` is the way in. `driver` and
`holder` alone import Ray, so this file imports nothing.
"""
