import pytest

from tests.support.kubernetes_fixtures import control_plane, kube, kubelets  # noqa: F401
from tests.support.kubernetes_site import Site


@pytest.fixture
def site(kube, scheduled, endpoint):  # noqa: F811
    return Site(kube, scheduled, endpoint)
