"""Getting in, and being told why not."""

import shutil
import socket
import time
from dataclasses import replace
from types import SimpleNamespace

import anyio
import nkeys
import pytest
import tenacity

from keelrack.events.errors import BadInput, Denied, KeelrackError, NoCluster, Unavailable
from keelrack.events.jetstream import cluster as connection
from keelrack.events.jetstream import streams
from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.jetstream.inbox import publish_event
from keelrack.events.jetstream.queries import ask_status
from keelrack.events.jetstream.streams import StreamOptions, create_streams
from keelrack.events.schema import ClockTicked, JobSubmitted
from keelrack.workers.transfer.export import export_journal
from tests.support.nats_cluster import JETSTREAM, Server
from tests.support.processes import free_port


async def gets_in(endpoint):
    async with connect(endpoint) as cluster:
        await cluster.nc.flush()
        return cluster.nc.is_connected


@pytest.mark.parametrize("name", ["", "a.b", "*", ">", "a b", "a/b", "a\n", "é", "x" * 65])
def test_a_cluster_name_that_would_change_a_subject_is_refused(name):
    with pytest.raises(BadInput, match="cluster's name"):
        Endpoint(cluster=name)


async def test_an_unreachable_server_is_named_without_its_password():
    port = free_port()
    with pytest.raises(Unavailable, match=f"nats://127.0.0.1:{port}: connection refused") as raised:
        await gets_in(endpoint := Endpoint(f"nats://me:hunter2@127.0.0.1:{port}"))
    assert "hunter2" not in f"{raised.value} {endpoint!r}"


async def test_a_port_that_stays_silent_is_named(monkeypatch):
    monkeypatch.setattr(connection, "_CONNECT_TIMEOUT_S", 0.3)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(Unavailable, match="no answer in time"),
    ):
        await gets_in(Endpoint(f"nats://127.0.0.1:{silent.getsockname()[1]}"))


@pytest.mark.parametrize(
    "url", ["nats://127.0.0.1:port", "nats://[::1", "http://127.0.0.1:1", "nats://", " , "]
)
async def test_a_bad_url_is_bad_input(url):
    with pytest.raises(BadInput, match="URL"):
        await gets_in(Endpoint(url))


async def test_a_client_names_a_missing_cluster_and_creates_nothing(endpoint, tmp_path):
    async with connect(endpoint) as cluster:
        for call in (
            publish_event(cluster, ClockTicked()),
            ask_status(cluster),
            export_journal(cluster, tmp_path / "x"),
        ):
            with pytest.raises(NoCluster, match="no cluster 'default'"):
                await call
        assert await cluster.js.streams_info() == [] and not (tmp_path / "x").exists()


async def test_a_server_without_jetstream_is_named(tmp_path):
    with Server(tmp_path / "plain") as server:
        async with connect(Endpoint(server.url)) as cluster:
            for call in (create_streams(cluster, StreamOptions()), publish_event(cluster, ClockTicked())):
                with pytest.raises(KeelrackError, match="no JetStream"):
                    await call


async def test_passwords_and_seeds_get_in_and_a_denial_is_named(tmp_path):
    seed = nkeys.encode_seed(bytes(range(32)), nkeys.PREFIX_BYTE_USER)
    (tmp_path / "seed").write_bytes(seed + b"\n")
    users = f"""authorization {{ users: [
        {{ nkey: {nkeys.from_seed(seed).public_key.decode()} }}
        {{ user: me, password: right, permissions: {{ publish: "keelrack.*.events.job.*" }} }} ] }}"""
    with Server(tmp_path / "server", f"{JETSTREAM}\n{users}") as server:
        with pytest.raises(Denied, match="wants credentials"):
            await gets_in(Endpoint(server.url))
        with pytest.raises(Denied, match="refused the credentials"):
            await gets_in(Endpoint(server.url, user="me", password="wrong"))
        async with connect(Endpoint(server.url, nkey=tmp_path / "seed")) as admin:
            await create_streams(admin, StreamOptions())
        async with connect(Endpoint(server.url.replace("//", "//me:right@"))) as publisher:
            assert await publish_event(publisher, JobSubmitted(job="a")) == 1
            with pytest.raises(Denied, match=r"may not publish to .keelrack.default.events.clock.ticked"):
                await publish_event(publisher, ClockTicked())


@pytest.mark.parametrize("option", ["creds", "nkey", "tls_ca", "tls_cert"])
async def test_a_file_of_the_wrong_kind_is_named(endpoint, tmp_path, option):
    (tmp_path / "notes.txt").write_text("SUrely not\n")
    with pytest.raises(BadInput, match=r"notes\.txt"):
        await gets_in(replace(endpoint, **{option: tmp_path / "notes.txt"}))


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
async def test_tls_checks_both_sides(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test -days 1"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "keyUsage=digitalSignature,keyCertSign"]
    await anyio.run_process([*make.split(), *names, "-out", cert, "-keyout", key])
    settings = f'tls {{ cert_file: "{cert}", key_file: "{key}", ca_file: "{cert}", verify: true }}'
    with Server(tmp_path / "server", settings) as server:
        assert await gets_in(Endpoint(server.url, tls_ca=cert, tls_cert=cert, tls_key=key))
        for lacking in (Endpoint(server.url), Endpoint(server.url, tls_ca=cert)):
            with pytest.raises(KeelrackError, match="--tls-c"):
                await gets_in(lacking)


async def test_a_long_wait_for_the_servers_uses_up_no_patience_with_a_rival(cluster, monkeypatch):
    describe, outcomes = streams.describe, []

    async def not_found_after_an_hour(*args):
        outcomes.append("found" if outcomes else "not found")
        if outcomes == ["not found"]:
            later = SimpleNamespace(monotonic=lambda: time.monotonic() + 3_600)
            monkeypatch.setattr(tenacity, "time", later)
            raise NoCluster
        return await describe(*args)

    monkeypatch.setattr(streams, "describe", not_found_after_an_hour)
    assert await create_streams(cluster, StreamOptions()) == await describe(cluster)
    assert outcomes == ["not found", "found"]
