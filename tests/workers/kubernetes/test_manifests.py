"""Users' text stays text in what is sent to Kubernetes, and the site's template is merged or refused."""

import itertools

import pytest
from lightkube.resources.core_v1 import Pod

from keelrack.events.errors import BadInput
from keelrack.events.jetstream.inbox import publish_events
from keelrack.events.jetstream.streams import Description
from keelrack.events.schema import CommandFailed, Place, Run, Slice, TeamConfigured
from keelrack.workers.kubernetes import names
from keelrack.workers.kubernetes.api import Api, ApiRefused
from keelrack.workers.kubernetes.manifests import JobManifests, literal
from keelrack.workers.kubernetes.options import KubernetesOptions
from keelrack.workers.kubernetes.record import accept
from keelrack.workers.kubernetes.template import Blueprint
from tests.support.kubernetes import DEPLOY, environment, expand, node_of

JOURNAL = Description("journal", simulated=False)
AWKWARD_NAMES = ["Train", "train", "train.", "7b", "---", "../a b/$(HOME)", "a,b=c!", "模型", "x" * 128]


def manifests(run, nodes=1, template=None, **options):
    layout = (Slice("rack", tuple(f"n{index}" for index in range(nodes))),)
    place = Place(job="train", generation=1, reason="", slices=layout, run=run)
    blueprint = Blueprint("default", KubernetesOptions(pod_template=template, **options))
    return JobManifests(blueprint, accept(None, place, (), 0, JOURNAL), "", dict.fromkeys(run.secrets, "s"))


def load_template(path):
    blueprint = Blueprint("default", KubernetesOptions(pod_template=path))
    return blueprint.metadata, blueprint.spec, blueprint.container


def container(pod):
    return pod["spec"]["containers"][0]


def test_every_short_string_comes_through_expansion_unchanged():
    for length in range(7):
        for text in map("".join, itertools.product("$()A", repeat=length)):
            assert expand(literal(text), {"A": "expanded"}) == text
    assert expand("$(A) $$", {"A": "expanded"}) == "expanded $"


def test_the_names_of_stored_objects_do_not_change():
    assert names.pod_name(names.key_of("default", "late"), 3, 12) == "late-6c1181e3e3e2-r3-g12"
    assert names.key_of("other", "late") != names.key_of("default", "late")


async def test_any_job_name_and_any_value_reach_the_pod_as_text(site, kube):
    kube.add_rack("a", 3)
    kube.add_secret("keelrack-secrets.team.default", TOKEN="!")
    words = ("sh", "-c", "echo $(TOKEN) $$ $(PET_NNODES) $é; $HOME")
    env = {"FIRST": "1", "SECOND": "$(FIRST) $(TOKEN)\n$$"}
    async with site.executor():
        for name in AWKWARD_NAMES:
            await site.submit(name, gpus=1, run=Run(image="x", command=words, env=env, secrets=("TOKEN",)))
        for name in AWKWARD_NAMES:
            pod = (await site.ranks(name, 1))[0]
            seen = environment(pod)
            assert seen["KEELRACK_JOB"] == name and env.items() <= seen.items()
            assert tuple(expand(word, {**seen, "TOKEN": "!"}) for word in container(pod)["command"]) == words
            assert kube.secrets_of(pod)["TOKEN"] == "!"
        assert kube.ranks("Train")[0]["metadata"]["labels"]["keelrack/job"] == "Train"


async def test_a_job_gets_the_secrets_of_its_user_and_its_team_and_no_others(site, kube):
    kube.add_rack("a", 1)
    kube.add_secret("keelrack-secrets", OLD="everybody's")
    kube.add_secret("keelrack-secrets.user.ann", TOKEN="ann's")
    kube.add_secret("keelrack-secrets.team.nlp", TOKEN="nlp's", DATA="shared")
    kube.add_secret(names.secret_name("keelrack-secrets", "user", "Ann@x.org"), TOKEN="the other Ann's")
    await publish_events(site.cluster, [TeamConfigured(team="nlp", members=("ann", "bo"))])
    async with site.executor():

        async def secrets(job, wanted, **owner):
            await site.submit(job, gpus=1, run=Run(image="x", secrets=wanted), **owner)
            given = kube.secrets_of((await site.ranks(job, 1))[0])
            return [given[name] for name in wanted]

        assert await secrets("a", ("TOKEN", "DATA"), user="ann", team="nlp") == ["ann's", "shared"]
        assert await secrets("b", ("TOKEN",), user="bo", team="nlp") == ["nlp's"]
        assert await secrets("c", ("TOKEN",), user="Ann@x.org") == ["the other Ann's"]
        await site.submit("d", gpus=1, run=Run(image="x", secrets=("OLD", "TOKEN")), user="bo")
        reason = (await site.first_event(CommandFailed)).reason
        assert "'OLD'" in reason and "keelrack-secrets.user.bo or keelrack-secrets.team.default" in reason
        assert not kube.pods("d")


@pytest.mark.parametrize("nodes", [2, 10, 11, 101])
def test_host_names_sort_as_the_ranks_do(nodes):
    job = manifests(Run(image="x"), nodes=nodes)
    specs = [job.pod(rank, 4)["spec"] for rank in range(nodes)]
    addresses = [f"{spec['hostname']}.{spec['subdomain']}" for spec in specs]
    assert addresses == sorted(addresses) == job.files()["SKYPILOT_NODE_IPS"].splitlines()


def test_neither_a_variable_nor_a_secret_can_misstate_the_layout():
    run = Run(image="x", env={"PET_NNODES": "9"}, secrets=("PET_NODE_RANK",))
    seen = environment(manifests(run, nodes=2).pod(1, 4))
    assert (seen["PET_NNODES"], seen["PET_NODE_RANK"]) == ("2", "1")


def test_a_large_jobs_addresses_are_stored_once_and_not_in_each_pod():
    job = manifests(Run(image="x"), nodes=500)
    [entry] = [entry for entry in container(job.pod(0, 4))["env"] if entry["name"] == "SKYPILOT_NODE_IPS"]
    assert len(job.files()[entry["valueFrom"]["configMapKeyRef"]["key"]].splitlines()) == 500


def test_a_template_is_merged_into_each_pod_and_is_not_changed_by_it(tmp_path):
    (tmp_path / "pod.yaml").write_text("""
        metadata: {labels: {team: research, keelrack/rank: "9"}, annotations: }
        spec:
          hostNetwork: true
          volumes: [{name: shm, emptyDir: {}}]
          containers:
            - image: site
              args: [--default]
              env: [{name: NCCL_DEBUG, value: INFO}, {name: MODEL, value: small}]
              resources: {limits: {rdma/ib: 1, nvidia.com/gpu: 1}}
              volumeMounts: [{name: shm, mountPath: /dev/shm}]
    """)
    run = Run(command=("train",), env={"MODEL": "large"})
    job = manifests(run, nodes=2, template=tmp_path / "pod.yaml", compute_domain=True)
    job.pod(0, 4)
    pod = job.pod(1, 4)
    assert {"team": "research", "keelrack/rank": "1"}.items() <= pod["metadata"]["labels"].items()
    assert container(pod)["image"] == "site" and "args" not in container(pod)
    assert container(pod)["resources"]["limits"] == {"rdma/ib": 1, "nvidia.com/gpu": "4"}
    assert len(container(pod)["resources"]["claims"]) == 1
    assert {"NCCL_DEBUG": "INFO", "MODEL": "large"}.items() <= environment(pod).items()
    assert [volume["name"] for volume in pod["spec"]["volumes"]] == [
        "shm",
        "keelrack",
        "keelrack-run",
        "keelrack-stop",
    ]
    assert pod["spec"]["dnsPolicy"] == "ClusterFirstWithHostNet"
    assert pod["spec"]["automountServiceAccountToken"] is False


@pytest.mark.parametrize("field", ["hostPID", "shareProcessNamespace"])
def test_no_hook_signals_process_1_where_that_is_not_the_rank(tmp_path, field):
    (tmp_path / "pod.yaml").write_text(f"spec: {{{field}: true}}")
    pod = manifests(Run(image="x"), nodes=2, template=tmp_path / "pod.yaml").pod(0, 4)
    assert not {"lifecycle", "readinessProbe"} & container(pod).keys()
    assert environment(pod)["KEELRACK_MEMBERS_FILE"] == "/etc/keelrack/members.json"
    with pytest.raises(ApiRefused, match="warns of the time limit"):
        manifests(Run(image="x", warn_before_s=9), template=tmp_path / "pod.yaml").pod(0, 4)
    with pytest.raises(ApiRefused, match="sees heartbeats"):  # or it would be called hung however well it ran
        manifests(Run(image="x", progress="heartbeat", hang_after_s=9), template=tmp_path / "pod.yaml").pod(
            0, 4
        )


def test_a_templates_own_affinity_probe_and_hook_stay(tmp_path):
    (tmp_path / "pod.yaml").write_text("""
        spec:
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms: [{matchExpressions: [{key: pool, operator: Exists}]}]
          containers: [{readinessProbe: {tcpSocket: {port: 1}}, lifecycle: {preStop: {sleep: {seconds: 1}}}}]
    """)
    pod = manifests(Run(image="x", stop_grace_s=0), nodes=2, template=tmp_path / "pod.yaml").pod(1, 4)
    assert node_of(pod) == "n1" and "'key': 'pool'" in str(pod["spec"]["affinity"])
    assert container(pod)["readinessProbe"] == {"tcpSocket": {"port": 1}}
    assert container(pod)["lifecycle"] == {"preStop": {"sleep": {"seconds": 1}}}
    assert pod["spec"]["terminationGracePeriodSeconds"] == 1  # 0 would delete it by force


async def test_a_template_may_leave_out_what_kubernetes_does_without(tmp_path, kube):
    (tmp_path / "pod.yaml").write_text("""
        metadata: {name: 2027}
        spec:
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution: {}
              preferredDuringSchedulingIgnoredDuringExecution: [{weight: 1}]
          volumes: [{name: disk, iscsi: {targetPortal: san, iqn: "iqn.2027-01.test:disk"}}]
          containers:
            - env: [{name: BUILT, value: 2027-01-02}]
              livenessProbe: {httpGet: {port: 80, httpHeaders: [{name: Accept}]}}
    """)
    pod = manifests(Run(image="x"), nodes=2, template=tmp_path / "pod.yaml").pod(1, 4)
    api = Api(KubernetesOptions(kubeconfig=kube.control_plane.kubeconfig()))
    made = (await api.create(Pod, pod, dry_run=True)).to_dict()
    await api.client.close()
    assert node_of(made) == "n1" and environment(made)["BUILT"] == "2027-01-02"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_saved_on_windows_reads_the_same(tmp_path, encoding):
    clean = DEPLOY / "pod-template.yaml"
    (tmp_path / "pod.yaml").write_text(clean.read_text(), encoding=encoding, newline="\r\n")
    assert load_template(tmp_path / "pod.yaml") == load_template(clean)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("spec:\n  a: [", "line 2"),
        ("", "Expected `object`"),
        ("tolerations: []", "unknown field `tolerations`"),
        ("kind: Deployment", "written as a Pod"),
        ("spec: {containers: [{}, {}]}", "initContainers"),
        ("spec: {restartPolicy: Always}", "must be Never"),
        ("spec: {nodeName: n1}", "spec.nodeName"),
        ("spec: {containers: {name: a}}", "spec.containers"),
        ("spec: &a {x: *a}", "not a pod's manifest"),
        ("metadata: {labels: {version: 1}}", "metadata.labels"),
        ("spec: {containers: [a]}", "spec.containers[0]"),
        ("spec: {tolerations: [a]}", "spec.tolerations[0]"),
        ("spec: {containers: [{volumeMounts: [{name: a}]}]}", "mountPath"),
        ("spec: {containers: [{env: {A: b}}]}", "containers[0].env"),
    ],
)
def test_a_bad_template_is_refused_with_its_name_and_the_cause(tmp_path, text, words):
    (tmp_path / "pod.yaml").write_text(text)
    with pytest.raises(BadInput) as refusal:
        load_template(tmp_path / "pod.yaml")
    assert "pod.yaml" in str(refusal.value) and words in str(refusal.value)
