"""A scheduler, Kubernetes executors and an API server in one test, and the steps that tests take."""

from contextlib import asynccontextmanager

import anyio

from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.inbox import publish_event
from keelrack.events.jetstream.queries import ask_job, ask_status
from keelrack.events.schema import CommandSucceeded, JobSubmitted, PolicyChanged, Run, SettingsChange
from keelrack.workers.executor.service import run_executor
from keelrack.workers.kubernetes.options import KubernetesOptions
from keelrack.workers.kubernetes.service import open_kubernetes
from tests.support.services import background, eventually, journal_records

RUN = Run(image="trainer", command=("train",))


class Site:
    def __init__(self, kube, cluster, endpoint):
        self.kube, self.cluster, self.endpoint = kube, cluster, endpoint

    def options(self, **options):
        options.setdefault("dead_node_s", 0)  # most tests have no kubelets that could answer
        return KubernetesOptions(kubeconfig=self.kube.control_plane.kubeconfig(), **options)

    @asynccontextmanager
    async def executor(self, *, takes_commands=True, **options):
        async def serve(*, task_status):
            async with (
                connect(self.endpoint, patient=True) as cluster,
                open_kubernetes(cluster, self.options(**options)) as executor,
            ):
                task_status.started(executor)
                await (run_executor(cluster, executor) if takes_commands else anyio.sleep_forever())

        async with background(serve) as executor:
            yield executor

    async def publish(self, event):
        await publish_event(self.cluster, event)

    async def set_policy(self, **settings):
        await self.publish(PolicyChanged(settings=SettingsChange(**settings)))

    async def submit(self, job, nodes=1, run=RUN, **fields):
        await self.publish(JobSubmitted(job=job, nodes=nodes, run=run, **fields))

    async def ranks(self, job, count):
        return await eventually(lambda: len(found := self.kube.ranks(job)) == count and found)

    async def launch(self, job, nodes=1, **fields):
        """Submits a job, starts its pods, and gives them by rank once the scheduler knows that it runs."""
        await self.submit(job, nodes, **fields)
        ranks = await self.ranks(job, nodes)
        self.kube.start(*ranks.values())
        await self.job_becomes(job, "running")
        return ranks

    async def replacement(self, job, rank, old):
        """The pod that takes a rank over from `old`."""

        def found():
            pod = self.kube.ranks(job).get(rank)
            return pod if pod and pod["metadata"]["uid"] != old["metadata"]["uid"] else None

        return await eventually(found)

    async def job(self, job):
        return await ask_job(self.cluster, job)

    async def job_becomes(self, job, state):
        async def reached():
            status = await self.job(job)
            return status if status and status.state == state else None

        return await eventually(reached)

    async def repaired(self, job):
        """Waits until the latest command is confirmed, since a job is `running` during a swap too."""

        async def confirmed():
            status = await self.job_becomes(job, "running")
            return status if await self.confirmations(status.generation) else None

        return await eventually(confirmed)

    async def racks(self):
        return {rack.rack: rack for rack in (await ask_status(self.cluster)).racks}

    async def nodes(self):
        return {node.node: node for rack in (await self.racks()).values() for node in rack.nodes}

    async def node_becomes(self, name, **fields):
        async def reached():
            node = (await self.nodes()).get(name)
            return node if node and all(getattr(node, key) == fields[key] for key in fields) else None

        return await eventually(reached)

    async def events(self, kind):
        return [
            record.event for record in await journal_records(self.cluster) if isinstance(record.event, kind)
        ]

    async def confirmations(self, generation):
        return [event for event in await self.events(CommandSucceeded) if event.generation == generation]

    async def decisions(self, kind):
        records = await journal_records(self.cluster)
        return [decision for record in records for decision in record.decisions if isinstance(decision, kind)]

    async def first_event(self, kind):
        return (await eventually(lambda: self.events(kind)))[0]
