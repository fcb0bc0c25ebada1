import sys

import msgspec

from kcoral_jupyter.worker import app
from kcoral_jupyter.worker.ipc.launch import WorkerArgs

app.run(msgspec.json.decode(sys.argv.pop(), type=WorkerArgs))
