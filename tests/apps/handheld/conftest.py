import pytest

from tests.support.browser import launch_chromium
from tests.support.rig import make_plot_list, serve_rig


@pytest.fixture(scope="module")
def open_page():
    with launch_chromium() as opener:
        yield opener


@pytest.fixture
def page(open_page):
    with open_page() as opened:
        yield opened


@pytest.fixture
def rig(page, tmp_path):
    with serve_rig(tmp_path, make_plot_list(12)) as harness:
        page.goto(harness.address)
        yield harness
