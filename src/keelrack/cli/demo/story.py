"""The demo's story. It chooses only the events, and reports decisions as the journal has them."""

from collections import Counter

from keelrack.cli.demo.narrator import Narrator
from keelrack.cli.render import print_explanation, print_rack_map
from keelrack.events import clock, schema
from keelrack.events.client import AsyncClient
from keelrack.events.errors import KeelrackError
from keelrack.events.schema import BaseCommand, Command, Defrag, Place, Relocate, Swap, type_of
from keelrack.events.words import count, listing, node_list, slice_words
from keelrack.workers.bench.trial import read_records

PATIENCE_S = 30.0
_RACKS, _RACK_NODES = 10, 18


class Story:
    def __init__(self, client: AsyncClient, narrator: Narrator) -> None:
        self._client, self._narrator = client, narrator
        self._told: dict[int, Command] = {}  # by generation

    async def tell(self) -> Counter[str]:
        """Give the number of commands of each type."""
        client, chapter, say = self._client, self._narrator.chapter, self._narrator.say

        chapter("A 128-node job lands on whole racks")
        say(f"A synthetic cluster of {_RACKS} NVL72 racks, {_RACK_NODES} nodes each, joins over NATS.")
        for number in range(1, _RACKS + 1):
            nodes = tuple(f"r{number:02}-n{node:02}" for node in range(1, _RACK_NODES + 1))
            await client.send(schema.RackRegistered(rack=f"r{number:02}", nodes=nodes))
        await client.submit("pretrain", nodes=128, team="llm", priority=10)
        await self._report("pretrain", Place)
        await self._show_racks()

        chapter("A node fails, and a spare takes its rank")
        broken = [await self._fail(2, "Xid 79, GPU has fallen off the bus", Swap)]
        await self._show_racks()

        chapter("The rack runs out of spares, and its slice relocates")
        broken.append(await self._fail(7, "Xid 48, double-bit ECC error", Swap))
        broken.append(await self._fail(11, "Xid 119, GSP timeout", Relocate))
        await self._show_racks()

        chapter("Small jobs come and go, and leave the cluster fragmented")
        say(f"{node_list(broken)} are repaired, and six movable jobs arrive.")
        for node in broken:
            await client.send(schema.NodeRecovered(node=node))
        jobs, last_on_rack = [f"eval-{number}" for number in range(1, 7)], {}
        for job in jobs:
            await client.submit(job, nodes=6, team="research", movable=True)
            last_on_rack[(await self._report(job, Place)).slices[0].rack] = job
        finished = [job for job in jobs if job not in last_on_rack.values()]
        for job in finished:
            await client.send(schema.JobCompleted(job=job))
        say(f"{listing(finished)} finish.")
        await self._show_racks()

        chapter("A rack-scale job waits, and defrag frees a rack for it")
        await client.submit("finetune", nodes=16, team="llm")
        print_explanation(self._narrator.console, await client.explain("finetune"), clock.now_ms())
        await self._narrator.pause()
        say()
        say("The demo will not sit out those delays: it sets defrag_after_s and min_run_s to 0.")
        await client.send(schema.PolicyChanged(settings=schema.SettingsChange(defrag_after_s=0, min_run_s=0)))
        await self._report("finetune", Defrag)
        await self._show_racks()
        return Counter(map(type_of, self._told.values()))

    async def _fail(self, rank: int, reason: str, expected: type[Command]) -> str:
        node = (await self._client.job("pretrain")).slices[0].nodes[rank]
        self._narrator.say(f"{node} fails: {reason}.")
        await self._client.send(schema.NodeFailed(node=node, reason=reason))
        await self._report("pretrain", expected)
        return node

    async def _report(self, job: str, expected: type[Command]) -> Command:
        """Once the job runs, print the new commands. The story cannot go on without the `expected` one."""
        await self._client.wait(job, "running", PATIENCE_S)
        found = None
        for record in await read_records(self._client):
            for command in record.decisions:
                if isinstance(command, BaseCommand) and command.generation not in self._told:
                    words = f"{type_of(command)} {command.job}{self._describe(command)}"
                    self._narrator.say(f"  record {record.seq}: {words}", "green")
                    self._told[command.generation] = command
                    found = command if isinstance(command, expected) else found
        if found is None:
            raise KeelrackError(f"the demo expected a {type_of(expected)}, and the scheduler issued none")
        return found

    def _describe(self, command: Command) -> str:
        match command:
            case Place():
                racks = dict.fromkeys(part.rack for part in command.slices)
                nodes = sum(len(part.nodes) for part in command.slices)
                return f": {count(nodes, 'node')} on {count(len(racks), 'rack')}, {node_list(racks)}"
            case Swap():
                return f": {command.replacement} takes the rank of {command.failed}"
            case Relocate() | Defrag():
                *_, before = (each.slices for each in self._told.values() if each.job == command.job)
                pairs = zip(before, command.slices, strict=True)
                moves = (f" from {old.rack} to {slice_words(new)}" for old, new in pairs if old != new)
                cause = f", for {command.for_job}" if isinstance(command, Defrag) and command.for_job else ""
                return ";".join(moves) + cause
        return f": {command.reason}"

    async def _show_racks(self) -> None:
        print_rack_map(self._narrator.console, await self._client.status())
        await self._narrator.pause()
