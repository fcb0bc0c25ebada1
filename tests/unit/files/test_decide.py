import itertools

import pytest
from msgspec.structs import replace

from kcoral_jupyter.files.decide import Action, decide
from kcoral_jupyter.files.messages import ELSEWHERE, FileEntry, Origin, nothing

VERSIONS = {
    "-": nothing("p"),
    "1": FileEntry("p", 1, "one"),
    "2": FileEntry("p", 1, "two"),
    "3": FileEntry("p", 1, "three"),
    "1x": FileEntry("p", 1, "one", executable=True),
    "large": FileEntry("p", 1 << 40, modified_ns=5),
    "later": FileEntry("p", 1 << 40, modified_ns=6),
    "dir": FileEntry("p", 0, folder=True),
    "link": FileEntry("p", 0, link="q"),
    "out": FileEntry("p", 0, link=ELSEWHERE),
    "moved": FileEntry("p", None, moved_to=ELSEWHERE),
}
TABLE = """
    agreed  laptop  copy   origin       action
    1       1       1      LAPTOP       AGREE
    -       2       2      CELL         AGREE
    1       -       -      OUTSIDE      AGREE
    -       large   large  CELL         AGREE

    -       1       -      LAPTOP       SEND
    1       2       1      LAPTOP       SEND
    1       2       1      CELL         SEND
    1       -       1      LAPTOP       SEND
    1       1x      1      LAPTOP       SEND
    dir     link    dir    LAPTOP       SEND
    link    dir     link   LAPTOP       SEND
    1       1       2      LAPTOP       SEND

    -       -       1      CELL         FETCH
    1       1       2      CELL         FETCH
    1       1       -      CELL         FETCH
    1       1       1x     CELL         FETCH
    1       1x      2      CELL         FETCH
    1       1       dir    CELL         FETCH
    dir     dir     link   CELL         FETCH
    large   large   later  CELL         FETCH

    1       1       -      OUTSIDE      SEND
    1       1       2      OUTSIDE      SEND
    1       1       1x     OUTSIDE      SEND
    1       -       2      OUTSIDE      SEND
    dir     dir     out    OUTSIDE      SEND
    1       1       2      CUT_UPLOAD   SEND
    -       -       2      CUT_UPLOAD   SEND
    -       -       1      OUTSIDE      LEAVE

    1       2       3      CELL         CONFLICT
    -       1       2      CELL         CONFLICT
    1       2       -      CELL         CONFLICT
    1       -       2      CELL         CONFLICT
    -       1       dir    CELL         CONFLICT
    1       1       2      UNEXPLAINED  CONFLICT

    dir     dir     out    CELL         LEAVE
    1       1       moved  CELL         LEAVE
    1       2       moved  CELL         SEND
"""


@pytest.mark.parametrize("row", list(filter(None, TABLE.splitlines()[2:])), ids=str.strip)
def test_the_table(row):
    *names, origin, action = row.split()
    agreed, laptop, copy = map(VERSIONS.get, names)
    assert decide(agreed, laptop, replace(copy, origin=Origin[origin])) is Action[action]


def test_only_a_cell_changes_the_laptop_and_never_an_edit():
    for agreed, laptop, copy in itertools.product(VERSIONS.values(), repeat=3):
        for origin in Origin:
            action = decide(agreed, laptop, replace(copy, origin=origin))
            if action is Action.FETCH and laptop.digest != copy.digest:
                assert origin is Origin.CELL
                assert (laptop.size, laptop.digest) == (agreed.size, agreed.digest)
