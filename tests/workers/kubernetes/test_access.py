"""Pods run as their owners and get the mounts that the site allows. Any other job fails at once."""

import pytest

from keelrack.events.errors import BadInput
from keelrack.events.schema import JobEnded, Place, Run
from keelrack.workers.kubernetes.api import Impossible
from keelrack.workers.kubernetes.options import KubernetesOptions
from keelrack.workers.kubernetes.template import Blueprint
from tests.support.services import eventually

OWNERS = (
    "ann: {runAsUser: 1001, runAsGroup: 100, supplementalGroups: [7]}\nbo: {runAsUser: 2, runAsGroup: 3}\n"
)
TEMPLATE = """
spec:
  securityContext: {runAsUser: 9, fsGroup: 50}
  volumes:
    - {name: data, persistentVolumeClaim: {claimName: data}}
    - {name: models, hostPath: {path: /mnt/models}}
    - {name: scratch, emptyDir: {}}
  containers:
    - securityContext: {runAsUser: 0, capabilities: {add: [IPC_LOCK]}}
      volumeMounts:
        - {name: data, mountPath: /data}
        - {name: scratch, mountPath: /data/sets/cache}
        - {name: models, mountPath: /models, subPath: public, readOnly: true}
"""


def load_owners(path):
    return Blueprint("default", KubernetesOptions(pod_owners=path)).owners


@pytest.fixture
def files(tmp_path):
    (tmp_path / "owners.yaml").write_text(OWNERS)
    (tmp_path / "pod.yaml").write_text(TEMPLATE)
    return {"pod_owners": tmp_path / "owners.yaml", "pod_template": tmp_path / "pod.yaml"}


async def test_a_pod_has_its_owners_identity_and_its_jobs_mounts(site, kube, files):
    kube.add_rack("a", 2)
    async with site.executor(**files):
        mounts = ("/data/sets:/input:ro", "/models/7b:/model:rw", "/data")
        await site.submit("a", run=Run(image="x", mounts=mounts), user="ann")
        await site.submit("b", user="bo")
        ann, bo = [(await site.ranks(job, 1))[0]["spec"] for job in "ab"]
    identity = {"runAsUser": 1001, "runAsGroup": 100, "supplementalGroups": [7], "fsGroup": 50}
    assert ann["securityContext"] == identity
    assert bo["securityContext"] == {"runAsUser": 2, "runAsGroup": 3, "fsGroup": 50}
    assert ann["containers"][0]["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    mounted = {each.pop("mountPath"): each for each in ann["containers"][0]["volumeMounts"]}
    assert mounted["/input"] == {"name": "data", "subPath": "sets", "readOnly": True}
    assert mounted["/input/cache"] == {"name": "scratch", "readOnly": True}
    assert mounted["/model"] == {"name": "models", "subPath": "public/7b", "readOnly": True}
    assert mounted["/data"] == {"name": "data"}
    assert "/input" not in str(bo)


async def test_a_job_that_no_pod_can_run_fails_at_its_first_start(site, kube, files):
    kube.add_rack("a", 6)
    jobs = {
        "'cy' has no identity": {"user": "cy"},
        "the job has none": {"user": None},
        "mounts /data, /models for jobs": {"run": Run(image="x", mounts=("/home",))},
        "without --warm-spares": {"recovery": "hot", "warm_spares": True},
        "names no image": {"run": Run(command=("train",))},
    }
    async with site.executor(**files):
        for words, fields in jobs.items():
            await site.submit(words, **{"user": "ann", "retries": 2, **fields})

        async def ends():
            return len(found := await site.decisions(JobEnded)) == len(jobs) and found

        for end in await eventually(ends):
            assert end.outcome == "failed" and end.job in end.reason
        assert len(await site.decisions(Place)) == len(jobs) and not kube.items("Pod")


@pytest.mark.parametrize(
    ("mount", "words"),
    [
        ("/database", "template mounts"),
        ("/:/host", "template mounts"),
        ("/data/sets/cache/x:/x", "template mounts"),
        ("/data/../home:/x", "write SOURCE"),
        ("data:/x", "write SOURCE"),
        ("/data:/x:rx", "write SOURCE"),
        ("/data:/", "own files"),
        ("/data://run/keelrack/x", "own files"),
    ],
)
def test_a_mount_is_refused_with_the_cause(files, mount, words):
    with pytest.raises(Impossible, match=words):
        Blueprint("default", KubernetesOptions(**files)).volume_mounts([mount])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_owners_saved_on_windows_read_the_same(files, tmp_path, encoding):
    (tmp_path / "saved.yaml").write_text(OWNERS, encoding=encoding, newline="\r\n")
    assert load_owners(tmp_path / "saved.yaml") == load_owners(files["pod_owners"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "Expected `object`"),
        ("ann: {runAsUser: 1}", "'ann'.*runAsGroup"),
        ("ann: {runAsUser: -1, runAsGroup: 1}", "'ann'.*runAsUser"),
        ("ann: {runAsUser: 1, runAsGroup: 1, groups: [2]}", "unknown field `groups`"),
    ],
)
def test_a_bad_file_of_owners_is_refused(tmp_path, text, words):
    (tmp_path / "owners.yaml").write_text(text)
    with pytest.raises(BadInput, match=f"owners.yaml.*{words}"):
        load_owners(tmp_path / "owners.yaml")
