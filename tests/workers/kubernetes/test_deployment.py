"""The executor as operators run it: real processes, the shipped manifests, and mistakes at the start."""

import json

import pytest
import yaml

from tests.support.command_line import CommandLine
from tests.support.kubernetes import DEPLOY, EXECUTOR, NAMESPACE, node_of, path_of, uids
from tests.support.processes import free_port, wait_until


@pytest.fixture
def run(processes, nats_server):
    """`processes` beside a scheduler, with no way to any Kubernetes but the one that a test names."""
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        processes.env.pop(name, None)
    processes.env["KEELRACK_URL"] = nats_server.url
    processes.start("scheduler").wait_for("leading")
    yield processes
    processes.stop_all()


def test_a_two_slice_job_goes_on_through_the_loss_of_a_node_and_of_the_executor(run, kube, tmp_path):
    keelrack = CommandLine(run.env["KEELRACK_URL"])

    def start_executor():
        kubeconfig, template = kube.control_plane.kubeconfig(), DEPLOY / "pod-template.yaml"
        flags = ("--kubeconfig", kubeconfig, "--pod-template", template)
        return run.start("executor", "--executor", "kubernetes", *flags)

    def records():
        return [record for record in keelrack.lines("export") if "seq" in record]

    def decided(kind):
        return [each for record in records() for each in record["decisions"] if each["type"] == kind]

    def confirmed(command):
        wanted = {"type": "command.succeeded", "generation": command["generation"]}
        return any(wanted.items() <= record["event"].items() for record in records())

    for rack in "ab":
        kube.add_rack(rack, 3)
    executor = start_executor()
    job = {
        "job": "train",
        "nodes": 4,
        "slice_size": 2,
        "spares": 1,
        "recovery": "hot",
        "run": {"image": "trainer"},
    }
    keelrack("publish", "-", input=json.dumps({"type": "job.submitted", **job}))
    before = wait_until(lambda: len(ranks := kube.ranks("train")) == 4 and ranks)
    assert before[0]["spec"]["containers"][0]["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
    kube.start(*before.values())
    wait_until(lambda: decided("job_started"))
    executor.kill()
    start_executor()

    lost = node_of(before[2])
    kube.set_conditions(lost, Ready="Unknown")
    after = wait_until(lambda: len(ranks := kube.ranks("train")) == 4 and node_of(ranks[2]) != lost and ranks)
    kube.start(after[2])
    [swap] = decided("swap")
    wait_until(lambda: confirmed(swap))
    assert (swap["failed"], swap["replacement"]) == (lost, node_of(after[2]))
    assert [len(part["nodes"]) for part in swap["slices"]] == [2, 2]
    assert uids(kube.ranks("train")) == {**uids(before), 2: after[2]["metadata"]["uid"]}

    kube.finish(*after.values())
    assert [ended["outcome"] for ended in wait_until(lambda: decided("job_ended"))] == ["succeeded"]
    assert not decided("stop") and not decided("reject")

    journal = tmp_path / "journal.jsonl"
    journal.write_text(keelrack("export").stdout)
    keelrack("replay", journal, "--verify")


def test_mistakes_are_named_at_the_start(run, kube, tmp_path):
    def complaint(*flags, code):
        return run.run("executor", "--executor", "kubernetes", *flags, code=code).stderr

    plane = kube.control_plane
    good = ("--kubeconfig", plane.kubeconfig())
    assert "--kubeconfig" in complaint(code=2)
    assert "rbac.yaml" in complaint("--kubeconfig", plane.kubeconfig("nobody"), code=1)
    assert "--namespace" in complaint(*good, "--namespace", "default", code=1)
    (tmp_path / "pod.yaml").write_text("spec: {volumez: []}")
    assert 'unknown field "spec.volumez"' in complaint(*good, "--pod-template", "pod.yaml", code=2)
    nowhere = f"https://127.0.0.1:{free_port()}"
    (tmp_path / "config").write_text(plane.kubeconfig().read_text().replace(plane.url, nowhere))
    assert nowhere in complaint("--kubeconfig", "config", code=1)


def test_the_api_server_accepts_the_shipped_deployment(kube):
    deployment = yaml.safe_load((DEPLOY / "executor.yaml").read_text())
    pod = kube.create(deployment, dryRun="All")["spec"]["template"]["spec"]
    assert (
        f"system:serviceaccount:{deployment['metadata']['namespace']}:{pod['serviceAccountName']}" == EXECUTOR
    )
    assert {f"--namespace={NAMESPACE}", "--compute-domain"} <= set(pod["containers"][0]["args"])


def test_the_shipped_role_lists_no_secrets_and_changes_nothing_outside_its_namespace(kube):
    kube.add_node("n1")
    kube.add_foreign_pod("theirs", "n1")
    with kube.control_plane.client(EXECUTOR) as executor:
        assert executor.get(path_of("Node")).is_success
        answers = [
            executor.get(path_of("Secret")),
            executor.get(path_of("Secret", "keelrack-nats", namespace="keelrack")),
            executor.get(path_of("ConfigMap", namespace="keelrack")),
            executor.delete(path_of("Node", "n1")),
            executor.delete(path_of("Pod", "theirs", "default")),
        ]
    assert [answer.status_code for answer in answers] == [403] * 5
