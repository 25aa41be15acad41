import pytest

from tests.support.passes import make_pass


@pytest.fixture(scope="package")
def simulated_pass():
    return make_pass()
