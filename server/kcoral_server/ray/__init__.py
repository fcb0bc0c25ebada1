"""Run workers on a Ray cluster. The server's core imports nothing from here.

    server ──── Ray ────▶ actor      in a placement group, which holds the slot
       │                    │ stdin
       └───── CURVE ───── agent ─── keeper ─── worker

Ray only finds room, and starts an agent there. It carries the `handshake`: settings, public keys
and lists of hardware. Code, values and files go over the `connection`, which needs no Ray.

    on the server   `backend` is the way in. `membership` follows the `nodes`, `capacity` asks Ray
                    for slots through `api`, and `remote` is the server's end of one agent.
    on a node       `actor` runs `__main__`, which becomes an `agent`.

Only `api` and `actor` import Ray, so this file imports nothing.
"""
