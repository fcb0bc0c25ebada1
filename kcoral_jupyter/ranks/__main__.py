import sys

from kcoral_jupyter.ranks import rank

rank.main(*map(int, sys.argv[1:]))
