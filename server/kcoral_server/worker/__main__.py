import sys

import msgspec

from kcoral_server.worker import app
from kcoral_server.worker.launch import Launch

app.run(msgspec.json.decode(sys.argv.pop(), type=Launch))
