"""Reading the kubeconfig."""

import pytest

from keelrack.events.errors import BadInput
from keelrack.workers.kubernetes.api import Api
from keelrack.workers.kubernetes.options import KubernetesOptions

CONFIG = """
clusters: [{name: c, cluster: {server: "https://127.0.0.1:1"}}]
users: [{name: u, user: {token: t}}]
contexts:
  - {name: one, context: {cluster: c, user: u}}
  - {name: two, context: {cluster: c, user: u, namespace: jobs}}
current-context: one
"""


def read(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "config").write_text(text, encoding=encoding)
    return Api(KubernetesOptions(kubeconfig=tmp_path / "config", **options))


def test_the_namespace_is_the_flags_or_else_the_contexts(tmp_path):
    assert read(tmp_path, CONFIG, "utf-16").namespace == "default"
    assert read(tmp_path, CONFIG, kube_context="two").namespace == "jobs"
    assert read(tmp_path, CONFIG, kube_context="two", namespace="mine").namespace == "mine"


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("", {}, "not a kubeconfig"),
        ("clusters: [", {}, "line 1"),
        ("kind: Config", {}, "lacks 'clusters'"),
        (CONFIG, {"kube_context": "three"}, "'three' not found"),
        (CONFIG, {"namespace": "../x"}, "not a namespace"),
        (CONFIG.replace(", user: u}}", "}}"), {}, "names no user"),
        (CONFIG.replace("{server:", "{certificate-authority: absent.crt, server:"), {}, "cannot be used"),
    ],
)
def test_a_bad_one_is_refused_with_the_cause(tmp_path, text, options, words):
    with pytest.raises(BadInput, match=words):
        read(tmp_path, text, **options)
