"""deploy/configure: what it writes, what it keeps, and what it refuses."""

import runpy
import ssl
import stat
import subprocess

import pytest

from tests.support.deployment import DEPLOY, configure

HOSTS = ("nats-a.example.com", "nats-b.example.com", "192.0.2.3")


@pytest.fixture
def site(tmp_path):
    assert configure(tmp_path / "a site", *HOSTS).returncode == 0
    return tmp_path / "a site"


def contents(site):
    return {str(path.relative_to(site)): path.read_bytes() for path in site.rglob("*") if path.is_file()}


def test_nats_accepts_each_servers_files_once_they_are_in_place(site, production_nats):
    for folder in site.glob("nats-*"):
        conf = folder / "site.conf"
        conf.write_text(conf.read_text().replace("/etc/keelrack-nats", "."))
        done = subprocess.run([production_nats, "-t", "-c", "server.conf"], cwd=folder, capture_output=True)
        assert done.returncode == 0 and b"is valid" in done.stdout + done.stderr, done


def test_whoever_writes_to_a_stream_may_look_at_it_as_an_unanswered_write_does():
    script = runpy.run_path(str(DEPLOY / "configure"))
    for role, subjects in {**script["PUBLISH"], "user": script["USER_REQUESTS"]}.items():
        written = {each.split(".")[2] for each in subjects if each.startswith("keelrack.")}
        for stream in written & {"events", "journal", "commands", "notices", "leases"}:
            looks = {f"$JS.API.STREAM.INFO.KEELRACK_{{C}}_{stream.upper()}", "$JS.API.STREAM.INFO.*"}
            assert looks & set(subjects), (role, stream)


def test_each_certificate_is_for_its_own_host_alone(site):
    def valid(number, *name):
        files = ["-CAfile", site / "clients" / "ca.pem", site / f"nats-{number}" / "server.pem"]
        done = subprocess.run(["openssl", "verify", "-x509_strict", *name, *files], capture_output=True)
        return done.returncode == 0

    assert valid(1, "-verify_hostname", HOSTS[0]) and valid(3, "-verify_ip", HOSTS[2])
    assert not valid(2, "-verify_hostname", HOSTS[0])


def test_only_the_cas_certificate_is_readable_by_others_and_its_key_goes_to_no_server(site):
    assert [path for path in site.rglob("*") if stat.S_IMODE(path.stat().st_mode) & 0o077] == [
        site / "clients" / "ca.pem"
    ]
    files = contents(site)
    assert [name for name, content in files.items() if content == files["private/ca.key"]] == [
        "private/ca.key"
    ]
    holders = {name for name, content in files.items() if files["private/scheduler.password"] in content}
    assert {name for name in holders if name.startswith("clients")} == {"clients/scheduler.env"}


def test_a_second_run_keeps_secrets_and_edits_and_renews_what_was_deleted(site):
    (site / "nats-1" / "site.conf").write_text("# edited")
    before = contents(site)
    (site / "private" / "reader.password").unlink()
    (site / "nats-2" / "server.pem").unlink()
    assert configure(site, *HOSTS).returncode == 0
    assert {name for name, content in contents(site).items() if content != before[name]} == {
        "private/reader.password",
        "clients/reader.env",
        "nats-2/server.pem",
        "nats-2/server.key",
        *(f"nats-{number}/users.conf" for number in (1, 2, 3)),
    }
    ssl.create_default_context().load_cert_chain(site / "nats-2/server.pem", site / "nats-2/server.key")


def test_users_are_kept_until_removed_and_each_secret_goes_only_where_it_is_needed(site):
    assert configure(site, *HOSTS, "--add-user", "ann", "--add-user", "bo.b").returncode == 0
    before = contents(site)
    assert configure(site, *HOSTS).returncode == 0 and contents(site) == before

    def holders(secret):
        return {name for name, content in contents(site).items() if before[secret] in content} - {secret}

    servers = {f"nats-{number}/users.conf" for number in (1, 2, 3)}
    assert holders("private/user-ann.password") == {"clients/user-ann.env", *servers}
    assert holders("private/user-ann.token") == {"clients/user-ann.env", "clients/gateway.env"}

    assert configure(site, *HOSTS, "--remove-user", "ann").returncode == 0
    assert not [name for name in contents(site) if "ann" in name]
    assert configure(site, *HOSTS, "--add-user", "ann").returncode == 0
    assert holders("private/user-ann.password") == holders("private/user-ann.token") == set()
    assert contents(site)["clients/user-bo.b.env"] == before["clients/user-bo.b.env"]


def test_each_node_has_a_password_of_its_own_until_it_is_removed(site):
    assert configure(site, *HOSTS, "--add-node", "n1,n2.lab\nn3").returncode == 0
    files = contents(site)
    assert files["clients/node-n2.lab.env"].endswith(b"KEELRACK_AGENT_NODE=n2.lab\n")
    password = files["private/node-n1.password"]
    assert [name for name in files if name.startswith("clients") and password in files[name]] == [
        "clients/node-n1.env"
    ]
    assert configure(site, *HOSTS, "--remove-node", "n1").returncode == 0
    assert not [name for name, content in contents(site).items() if password in content]
    assert contents(site)["clients/node-n3.env"] == files["clients/node-n3.env"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("a", "b"), "required"),
        (("a:4222", "b", "c"), "without a port"),
        (('a"\nb', "b", "c"), "not a host name"),
        ((*HOSTS, "--cluster", "a.>"), "letters, digits"),
        ((*HOSTS, "--cluster", "other"), "another cluster or other hosts"),
        ((*HOSTS, "--add-user", "*"), "letters, digits"),
        ((*HOSTS, "--add-user", "../ann"), "letters, digits"),
        ((*HOSTS, "--add-user", "ann", "--add-user", "Ann"), "letter case"),
        ((*HOSTS, "--add-user", "cy", "--remove-node", "n9"), "no node n9"),
        ((*HOSTS, "--add-node", "n1,*"), "letters, digits"),
        ((*HOSTS, "--store-gib", "0"), "a number of GiB"),
        ((*HOSTS, "--remove-user", "ann"), "no user ann"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(site, arguments, complaint):
    before = contents(site)
    done = configure(site, *arguments)
    assert (done.returncode, contents(site)) == (2, before)
    assert complaint in done.stderr and "Traceback" not in done.stderr
