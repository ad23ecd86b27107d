import pytest

from tests.support.agents import Site
from tests.support.network import Network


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
