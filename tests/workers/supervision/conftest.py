from tests.support.kubernetes_fixtures import control_plane, kube, kubelets  # noqa: F401
