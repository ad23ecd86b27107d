import pytest

from tests.support.kubernetes_fixtures import control_plane, kube, kubelets  # noqa: F401
from tests.support.kubernetes_site import Site


class SiteWithoutKubelets(Site):
    def options(self, **options):
        return super().options(**{"warning_s": 0, **options})  # nobody would read the warning


@pytest.fixture
def site(kube, scheduled, endpoint, request):  # noqa: F811
    kind = Site if "kubelets" in request.fixturenames else SiteWithoutKubelets
    return kind(kube, scheduled, endpoint)
