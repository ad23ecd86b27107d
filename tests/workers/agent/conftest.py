import pytest

from tests.support.accounts import open_folder, unix_users
from tests.support.agents import Site, quick_verdicts  # noqa: F401
from tests.support.network import Network
from tests.support.one_node import Bench


@pytest.fixture(scope="module")
def users():
    with unix_users(2) as users:
        yield users


@pytest.fixture
def ann(users):
    return users[0]


@pytest.fixture
def bo(users):
    return users[1]


@pytest.fixture
def open_bench():
    """A node whose folder other users can pass through."""
    with open_folder() as folder:
        bench = Bench(folder)
        yield bench
        bench.node.close()


@pytest.fixture
async def site(scheduled, tmp_path):
    site = Site(scheduled, tmp_path)
    yield site
    await site.close()


@pytest.fixture
async def wired_site(scheduled, tmp_path):
    """A site whose links can be cut."""
    with Network() as network:
        site = Site(scheduled, tmp_path, network)
        yield site
        await site.close()
