import sys

import msgspec

from kcoral_server.ipc.launch import WorkerArgs
from kcoral_server.worker import app

app.run(msgspec.json.decode(sys.argv.pop(), type=WorkerArgs))
