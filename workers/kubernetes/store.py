"""Keeps job records in ConfigMaps. Every write is a compare-and-swap, so executors need no lock."""

import msgspec
import structlog
from lightkube.resources.core_v1 import ConfigMap
from msgspec import Struct

from keelrack.events import clock
from keelrack.workers.kubernetes import names
from keelrack.workers.kubernetes.api import Api, ApiRefused
from keelrack.workers.kubernetes.hooks import MEMBERS_FILE
from keelrack.workers.kubernetes.manifests import JobManifests
from keelrack.workers.kubernetes.record import RECORD_VERSION, JobRecord
from keelrack.workers.kubernetes.template import Blueprint

_RECORD = "record.json"
_FORGOTTEN = "forgotten-generation"

log = structlog.get_logger()


class StoredRecord(Struct, frozen=True):
    """A record, which version of which ConfigMap it came from, and the members file beside it."""

    key: str
    record: JobRecord
    uid: str
    version: str
    members: str


class _Versioned(Struct):
    version: int


def read_stored(item: ConfigMap, cluster: str) -> StoredRecord:
    meta = item.metadata
    assert meta is not None
    text = (item.data or {}).get(_RECORD)
    if text is None or not names.is_ours(cluster, meta.labels):
        raise ApiRefused(f"ConfigMap {meta.name} is not Keelrack's, and has a name that a job needs")
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).version) != RECORD_VERSION:
            raise ApiRefused(f"ConfigMap {meta.name} is of version {version}; upgrade this executor")
        record = msgspec.json.decode(text, type=JobRecord)
    except msgspec.DecodeError as error:
        raise ApiRefused(f"ConfigMap {meta.name} is damaged ({error}); delete it") from None
    members = (item.data or {}).get(MEMBERS_FILE, "")
    return StoredRecord(meta.name or "", record, meta.uid or "", meta.resourceVersion or "", members)


class RecordStore:
    def __init__(self, api: Api, blueprint: Blueprint) -> None:
        self._api, self._blueprint, self._cluster = api, blueprint, blueprint.cluster
        # No job's key ends like this, since they all end in a hash.
        self._memory = f"{names.key_of(self._cluster, 'keelrack')}-forgotten"

    async def read(self, key: str) -> StoredRecord | None:
        item = await self._api.get(ConfigMap, key)
        return read_stored(item, self._cluster) if item else None

    async def write(self, record: JobRecord, old: StoredRecord | None) -> StoredRecord | None:
        """None if somebody else has written since `old` was read."""
        if old and old.record == record:
            return old
        job = record.command.job
        data = {_RECORD: msgspec.json.encode(record).decode()}
        if record.ended_s is None:
            data.update(JobManifests(self._blueprint, record).files())
            if old and old.members and not record.introduced:
                data[MEMBERS_FILE] = old.members
        metadata = {
            "name": names.key_of(self._cluster, job),
            **names.job_metadata(self._cluster, job, record.journal),
        }
        item = await self._put(metadata, data, old.version if old else None)
        return read_stored(item, self._cluster) if item else None

    async def give_up(self, old: StoredRecord) -> StoredRecord | None:
        """Has a record's pods stopped with no command from the scheduler. None if the record has changed."""
        log.warning("ending work that the scheduler does not follow", job=old.record.command.job)
        return await self.write(old.record.given_up(clock.wall.unstepped_s()), old)

    async def forgotten_generation(self) -> int:
        """The highest generation of any deleted record. A command up to it may have been overtaken."""
        return _generation_in(await self._api.get(ConfigMap, self._memory))

    async def forget(self, stored: StoredRecord) -> None:
        generation = stored.record.generation
        while _generation_in(item := await self._api.get(ConfigMap, self._memory)) < generation:
            metadata = {"name": self._memory, "labels": names.cluster_labels(self._cluster)}
            await self._put(metadata, {_FORGOTTEN: str(generation)}, item and item.metadata.resourceVersion)
        await self.delete(stored)

    async def delete(self, stored: StoredRecord) -> None:
        await self._api.delete(ConfigMap, stored.key, uid=stored.uid, resourceVersion=stored.version)

    async def _put(
        self, metadata: names.Manifest, data: dict[str, str], version: str | None
    ) -> ConfigMap | None:
        manifest = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}
        if version is None:
            return await self._api.create(ConfigMap, manifest)
        metadata["resourceVersion"] = version
        return await self._api.replace(ConfigMap, manifest)


def _generation_in(item: ConfigMap | None) -> int:
    text = (item.data or {}).get(_FORGOTTEN, "") if item else ""
    return int(text) if text.isdecimal() else 0
