"""What the parts of one executor share."""

from keelrack.events.jetstream.cluster import Cluster
from keelrack.workers.kubernetes.agenda import JobAgenda
from keelrack.workers.kubernetes.api import Api
from keelrack.workers.kubernetes.options import KubernetesOptions
from keelrack.workers.kubernetes.scheduler_link import SchedulerLink
from keelrack.workers.kubernetes.store import RecordStore
from keelrack.workers.kubernetes.template import Blueprint
from keelrack.workers.kubernetes.view import View


class Context:
    """The `store` asks the API server each time. The `view` costs nothing, and may be a moment behind."""

    def __init__(self, cluster: Cluster, options: KubernetesOptions) -> None:
        self.cluster, self.options = cluster, options
        self.blueprint = Blueprint(cluster.name, options)
        self.api = Api(options)
        self.exec_api = Api(options)  # or open shells would use up the connections that repairs need
        self.agenda = JobAgenda()
        self.view = View(self.api, self.blueprint, self.agenda)
        self.store = RecordStore(self.api, self.blueprint)
        self.scheduler = SchedulerLink(cluster)
