"""The agent that runs a session's workers on another node, and the server's protocol with it.

    server ──── Ray ────▶ actor      which has the slot for as long as it lives
       │                    │ stdin
       └───── CURVE ───── agent ─── keeper ─── worker

Ray carries only the `handshake`: settings, public keys and lists of hardware. All else goes over
the `connection`, as `messages`. The server's end is `backends.remote`, and `backends.ray` starts
the actors. Nothing here imports Ray.
"""
