import sys

from kcoral_server.worker.ranks import rank

rank.main(*map(int, sys.argv[1:]))
