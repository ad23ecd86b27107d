"""What a rank gets from its host, and what it never gets."""

import pytest

from keelrack.workers.agent.accounts import CannotRun
from keelrack.workers.agent.environment import Host

VARIABLES = {
    "PATH": "/usr/bin:/bin",
    "NCCL_DEBUG": "WARN",
    "SITE": "north",
    "KEELRACK_URL": "nats://agent:pass-word@127.0.0.1",
    "NATS_TOKEN": "another",
    "COPY": "nats://agent:pass-word@127.0.0.1",
}


def test_only_listed_variables_pass():
    assert set(Host(variables=VARIABLES).inherited()) == {"PATH", "NCCL_DEBUG", "PYTHONUNBUFFERED"}


def test_credentials_stay_behind_even_when_everything_is_passed():
    host = Host(variables=VARIABLES, pass_env=("*",), credentials=("pass-word", "bin"))
    assert set(host.inherited()) == {"PATH", "NCCL_DEBUG", "SITE", "PYTHONUNBUFFERED"}


@pytest.fixture
def store(tmp_path):
    """Puts a file into the secrets folder, and gives a host that has that folder."""

    def put(path, content):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(content)
        return Host(variables=VARIABLES, credentials=("pass-word",), secrets_dir=tmp_path)

    return put


@pytest.mark.parametrize(
    ("user", "team", "value"), [("ann", "llm", "ann's"), ("bob", "llm", "llm's"), (None, "llm", "llm's")]
)
def test_a_secret_is_the_users_or_else_the_teams(store, user, team, value):
    store("users/ann/TOKEN", b"ann's")
    assert store("teams/llm/TOKEN", b"llm's").secrets(["TOKEN"], user, team) == {"TOKEN": value}


@pytest.mark.parametrize("owner", ["bob", "../users/ann", "../teams/llm", "ann/", "llm/.", ".", ".."])
def test_no_other_name_leads_to_a_secret(store, owner):
    for folder in ("users/ann", "teams/llm", "users", "teams", "."):
        host = store(f"{folder}/TOKEN", b"value")
    with pytest.raises(CannotRun, match="not on this node; put it in"):
        host.secrets(["TOKEN"], owner, owner)
    with pytest.raises(CannotRun, match="cannot be a variable"):
        host.secrets(["../ann/TOKEN"], owner, owner)


def test_the_agents_variables_are_no_secrets(store):
    for host in (Host(variables=VARIABLES), store("teams/llm/TOKEN", b"value")):
        with pytest.raises(CannotRun, match="not on this node"):
            host.secrets(["SITE"], "ann", "llm")


@pytest.mark.parametrize(("name", "content"), [("NATS_TOKEN", b"any"), ("COPY", b"nats://a:pass-word@b")])
def test_credentials_cannot_be_asked_for_as_a_secret(store, name, content):
    with pytest.raises(CannotRun, match="the agent's own") as refusal:
        store(f"teams/llm/{name}", content).secrets([name], None, "llm")
    assert "pass-word" not in str(refusal.value)


@pytest.mark.parametrize(
    "content", [b"value", b"value \n\n", b"\xef\xbb\xbfvalue\r\n", "value\r\n".encode("utf-16")]
)
def test_a_secret_file_reads_as_people_save_it(store, content):
    assert store("teams/llm/TOKEN", content).secrets(["TOKEN"], None, "llm") == {"TOKEN": "value"}


@pytest.mark.parametrize("content", [b"value\xff", b"value\0", b"\n"])
def test_a_secret_that_is_no_text_is_refused_without_being_quoted(store, content):
    with pytest.raises(CannotRun, match="must be text") as refusal:
        store("teams/llm/TOKEN", content).secrets(["TOKEN"], None, "llm")
    assert "value" not in str(refusal.value)
