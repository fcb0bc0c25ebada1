"""Programs that some tests need. Without one they are skipped, except in CI."""

import os
import shutil

import pytest


def require(name):
    found = shutil.which(name)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}")
    return found
