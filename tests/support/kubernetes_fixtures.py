"""One API server for a folder of tests, under the RBAC of deploy/kubernetes, and emptied after each."""

import pytest
import yaml

from tests.support.kubernetes import COMPUTE_DOMAIN_CRD, DEPLOY, Admin, ControlPlane
from tests.support.kubernetes_kubelet import Kubelets


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    plane = ControlPlane(tmp_path_factory.mktemp("control-plane"))
    try:
        plane.start()
        admin = Admin(plane)
        with admin.http:
            for text in ((DEPLOY / "rbac.yaml").read_text(), COMPUTE_DOMAIN_CRD):
                for manifest in yaml.safe_load_all(text):
                    admin.create(manifest)
        yield plane
    finally:
        plane.stop()


@pytest.fixture
def kube(control_plane, request):
    if not control_plane.processes:  # the tests came in another order than they were collected in
        control_plane.start()
    admin = Admin(control_plane)
    with admin.http:
        yield admin
        admin.clear()
    # Even an idle API server takes time from the tests that come after.
    neighbours = (item for item in request.session.items if item.path.parent == request.path.parent)
    if request.node is [item for item in neighbours if "kube" in item.fixturenames][-1]:
        control_plane.stop()


@pytest.fixture
def kubelets(kube, tmp_path):
    with Kubelets(kube, tmp_path / "pods") as running:
        yield running
