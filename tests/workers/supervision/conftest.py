from tests.support.agents import quick_verdicts  # noqa: F401
from tests.support.kubernetes_fixtures import control_plane, kube, kubelets  # noqa: F401
