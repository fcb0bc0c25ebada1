"""As much of a wandb server as a run needs, on loopback."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FakeWandb(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.rows = []
        """Each row of history, with its run's id."""
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body
        request = json.loads(body) if body.startswith(b"{") else {}
        lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        self.server.rows += [(self.path.split("/")[-2], json.loads(line)) for line in lines]
        project = {"name": "p", "entity": {"name": "me"}}
        bucket = {
            "id": "1",
            "name": (request.get("variables") or {}).get("name"),
            "project": project,
        }
        data = {"viewer": {"id": "1", "entity": "me"}, "upsertBucket": {"bucket": bucket}}
        data["createRunFiles"] = {"uploadHeaders": [], "files": []}
        reply = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass
