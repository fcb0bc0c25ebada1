import functools

import pytest

from tests.compat import releases


@pytest.fixture(params=releases.COMMITS)
def version(request):
    return request.param


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    """Installs each release once, in whichever order the tests ask for them."""
    return functools.cache(lambda each: releases.install(each, tmp_path_factory.mktemp("release")))


@pytest.fixture
def released(version, install):
    """The `bin` folder of an environment that has that release."""
    return install(version)
