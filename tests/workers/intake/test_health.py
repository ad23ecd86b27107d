import json

import pytest

from keelrack.events import decode_event, encode
from keelrack.events.errors import BadInput
from keelrack.events.faults import kind_of_fault
from keelrack.events.schema import NodeFailed, type_of
from keelrack.workers.intake.findings import HealthRules, node_events
from keelrack.workers.intake.health import read_health


def events(*reports, known=None, **rules):
    text = "\n".join(each if isinstance(each, str) else json.dumps(each) for each in reports)
    made = node_events(read_health(text, "f", HealthRules(**rules)).found, known)
    return [decode_event(encode(event)) for event in made]


def changes(*reports, **options):
    return [(type_of(event), event.node, event.fault) for event in events(*reports, **options)]


def sentinel(gpu="0", **fields):
    entities = [{"entityType": "GPU", "entityValue": gpu}] if gpu else []
    return {"checkName": "GpuMemWatch", "nodeName": "n1", "entitiesImpacted": entities} | fields


def webhook(status="firing", starts="2026-01-05T09:00:00Z", **labels):
    alert = {"labels": {"alertname": "GpuXid", "hostname": "n1"} | labels, "startsAt": starts}
    return {"version": "4", "status": status, "alerts": [alert]}


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("Xid (PCI:0008:01:00): 79, pid='<unknown>', GPU has fallen off the bus.", "xid/79/0008:01:00"),
        ("GPU 0008:01:00.0: GPU has fallen off the bus.", "xid/79/0008:01:00"),
        ("Xid (0000:3B:00): 48, DBE", "xid/48/0000:3b:00"),
        ("Xid (PCI:0018:01:00): 149, NETIR Fatal XC1 i1 Link 03", "xid/149/0018:01:00"),
        ("Xid (PCI:0018:01:00): 145, RLW_REMAP Nonfatal XC0 i0 Link 08", None),
        ("Xid (PCI:0018:01:00): 145, RLW_REMAP Non-Fatal XC0", None),
        (
            "Xid (PCI:0000:03:00): 154, changed from 0x0 (None) to 0x1 (GPU Reset Required)",
            "xid/154/0000:03:00",
        ),
        ("Xid (PCI:0000:03:00): 154, changed from 0x1 (GPU Reset Required) to 0x0 (None)", None),
        ("Xid (0000:03:00): 13, Graphics Exception", None),
        ("Xid (PCI:0000:03:00): 31, pid=7, name=fatal, MMU Fault", None),
        ("Xid (PCI:0000:03:00): 45, Ch 00000008", None),
        ("Xid (PCI:0000:03:00): 163, new", None),
    ],
)
def test_only_a_gpus_own_xid_takes_the_node_out(line, fault):
    assert changes(f"[  12.5] NVRM: {line}", node="n1") == ([("node.failed", "n1", fault)] if fault else [])


def test_a_site_may_overrule_the_catalogue():
    log = ["NVRM: Xid (PCI:0000:03:00): 163, new", "NVRM: Xid (PCI:0000:03:00): 119, GSP"]
    rules = {"fatal_xids": [163], "ignored_xids": [119]}
    assert changes(*log, node="n1", **rules) == [("node.failed", "n1", "xid/163/0000:03:00")]


def test_repeated_lines_are_one_fault_whose_id_changes_only_if_it_comes_back():
    log = [f"[{at}.000] NVRM: Xid (PCI:0000:03:00): 119, GSP" for at in (10, 11, 900)]
    (first,), (again,), (later,) = (events(*lines, node="n1") for lines in (log[:2], log[:2], log))
    assert first.id == again.id != later.id


@pytest.mark.parametrize("stamp", ["Jan  5 09:00:00", "2026-01-05T09:00:00+0000"])
def test_syslog_names_the_node(stamp):
    lines = [f"{stamp} {host} kernel: [1.5] NVRM: Xid (PCI:0000:03:00): 79, gone" for host in ("a", "b.lan")]
    assert [event.node for event in events(*lines)] == ["a", "b.lan"]


def test_a_healthy_event_clears_only_its_own_device():
    assert changes(sentinel(isFatal=True), sentinel("1", isHealthy=True), sentinel(isHealthy=True)) == [
        ("node.failed", "n1", "nvsentinel/GpuMemWatch/gpu:0"),
        ("node.recovered", "n1", "nvsentinel/GpuMemWatch/gpu:1"),
        ("node.recovered", "n1", "nvsentinel/GpuMemWatch/gpu:0"),
    ]


def test_a_healthy_event_without_devices_clears_its_whole_check_and_no_other():
    known = {"n1": ["nvsentinel/GpuMemWatch/gpu:3", "nvsentinel/GpuMemWatch2/gpu:3", "default"]}
    _, *cleared = changes(sentinel(isFatal=True), sentinel(None, isHealthy=True), known=known)
    assert [fault for _, _, fault in cleared] == [f"nvsentinel/GpuMemWatch/gpu:{n}" for n in (0, 3)]


@pytest.mark.parametrize(
    "fields",
    [
        {"isFatal": False},
        {"isFatal": True, "processingStrategy": 2},
        {"isFatal": True, "processingStrategy": "STORE_ONLY"},
        {"isFatal": True, "quarantineOverrides": {"skip": True}},
    ],
)
def test_events_that_ask_for_no_action(fields):
    assert changes(sentinel(**fields)) == []


def test_a_re_export_has_the_same_id_whatever_its_envelope():
    event = sentinel(isFatal=True, recommendedAction="RESTART_BM", generatedTimestamp="2026-01-05T09:00:00Z")
    exports = [{"specversion": "1.0", "id": uuid, "data": {"healthEvent": event}} for uuid in "ab"]
    made = events(*exports, {"version": 1, "events": [event]}, [event])
    assert made == [made[0]] * 4
    assert made[0].id
    assert "RESTART_BM" in made[0].reason


def test_long_and_odd_text_still_gives_a_valid_event():
    odd = sentinel("é" * 300, checkName="a\n" * 200, message="x" * 500_000, isFatal=True)
    failed, recovered = events(odd, odd | {"isHealthy": True})
    assert failed.fault == recovered.fault


def test_an_alert_opens_and_closes_one_fault():
    fired, resolved, resent, again = events(
        *(webhook(status, err_code="79") for status in ("firing", "resolved")),
        webhook(starts="2026-01-05T10:00:00+01:00", err_code="79"),
        webhook(starts="2026-01-06T09:00:00Z", err_code="79"),
    )
    assert [type_of(event) for event in (fired, resolved)] == ["node.failed", "node.recovered"]
    assert fired.fault == resolved.fault == again.fault
    assert fired.id == resent.id
    assert len({fired.id, resolved.id, again.id}) == 3


def test_an_alerts_own_status_beats_the_groups():
    report = webhook(err_code="79")
    report["alerts"][0]["status"] = "resolved"
    assert changes(report)[0][0] == "node.recovered"


@pytest.mark.parametrize(
    ("labels", "rules", "node"),
    [
        ({"err_code": "13", "severity": "critical"}, {}, None),
        ({"xid": "119", "severity": "warning"}, {}, "n1"),
        ({"alertname": "GpuFallenOffBus"}, {}, "n1"),
        ({"alertname": "GpuEccErrors", "severity": "warning"}, {}, None),
        ({"alertname": "GpuIdle", "severity": "critical"}, {}, None),
        ({"alertname": "HttpErrors", "err_code": "79"}, {}, None),
        ({"alertname": "DiskDead", "keelrack": "fail"}, {}, "n1"),
        ({"alertname": "DiskDead"}, {"alerts": frozenset({"DiskDead"})}, "n1"),
        ({"err_code": "79", "keelrack": "ignore"}, {}, None),
        ({"err_code": "79", "node": "n2"}, {}, "n2"),
        ({"err_code": "79", "Hostname": "n3"}, {}, "n3"),
        ({"err_code": "79", "hostname": "", "instance": "n4:9400"}, {}, "n4"),
        ({"err_code": "79", "tray_name": "n5"}, {"node_label": "tray_name"}, "n5"),
        ({"err_code": "79", "hostname": ""}, {}, None),
    ],
)
def test_which_alerts_take_which_node_out(labels, rules, node):
    assert [event.node for event in events(webhook(**labels), **rules)] == ([node] if node else [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ok\nNVRM: Xid (PCI:0000:03:00): 79, gone", "f, line 2: .*--node"),
        ("BlockName=r1 Nodes=a", "f: not a health report"),
        ('{"alerts": []}\n{"kind": "List"}', "f, line 2: this JSON has neither"),
        ('{"checkName": "x", "isFatal": true}', "no `nodeName`"),
        ('{"checkName": "x", "nodeName": "n", "isFatal": "maybe"}', "isfatal"),
        ('{"alerts": [{"labels": 3}]}', "alert 1: .*labels"),
        ('{"checkName": ', "not valid JSON"),
    ],
)
def test_a_bad_report(text, message):
    with pytest.raises(BadInput, match=message):
        events(text)


def ignored(*reports, **rules):
    text = "\n".join(each if isinstance(each, str) else json.dumps(each) for each in reports)
    return read_health(text, "f", HealthRules(**rules))


def worded(text, **labels):
    report = webhook(**labels)
    report["alerts"][0]["annotations"] = {"description": text}
    return report


def still_open(*reports, **options):
    faults = set(options.get("known", {}).get("n1", ()))
    for kind, _, fault in changes(*reports, **options):
        (faults.add if kind == "node.failed" else faults.discard)(fault)
    return faults


def xid_event(code, gpu="0", **fields):
    return sentinel(gpu, checkName="SysLogsXIDError", errorCode=[code] if code else [], **fields)


@pytest.mark.parametrize(
    "name",
    [
        *("UncorrectableECCErrors", "RowRemapperFailure", "GPUFellOffBus", "NVLinkDown", "MissingGPUs"),
        *("gpu_double_bit_ecc", "DCGM_FI_DEV_XID_ERRORS", "DCGMExporterXidError", "InfiniBandLinkDown"),
        *("FailedNVSwitch", "GpuUnhealthy", "ECCUncorrectable"),
    ],
)
def test_names_of_broken_hardware(name):
    assert changes(webhook(alertname=name, severity="critical"))


@pytest.mark.parametrize(
    "name",
    [
        *("DCGMExporterDown", "GPUMetricsMissing", "NvidiaDcgmScrapeFailed", "XidMetricAbsent", "DCGMDown"),
        *("GpuMonitoringError", "GPUOperatorReconciliationFailed", "NvidiaDevicePluginDown", "GPUJobFailed"),
        *("GPUCorrectableECCErrors", "GpuThermalSlowdown", "MaxIdleConnections", "PostgresXidWraparound"),
    ],
)
def test_names_that_only_sound_like_it(name):
    assert changes(webhook(alertname=name, severity="critical")) == []


@pytest.mark.parametrize("rules", [{}, {"fatal_xids": [13], "ignored_xids": [79, 149, 20034]}])
@pytest.mark.parametrize(
    ("code", "text", "out"),
    [
        (79, "GPU has fallen off the bus", True),
        (13, "Graphics Exception", False),
        (63, "Row remapped", False),
        (149, "NETIR_LINK_EVT Fatal XC0", True),
        (149, "pid=7, name=nonfatal, NETIR_LINK_EVT Fatal XC0", True),
        (145, "RLW_REMAP Nonfatal XC0", False),
        (154, "GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)", True),
        (154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)", False),
        (20034, "Fatal, Link 30 LTSSM Fault Up", True),
        (22013, "Non-fatal, Link 12 Minion Link DLREQ interrupt", False),
    ],
)
def test_every_source_gets_the_same_verdict(code, text, out, rules):
    line = f"{'nvidia-nvswitch0: SXid' if code > 9999 else 'NVRM: Xid'} (PCI:0000:03:00.0): {code}, {text}"
    reports = [line, worded(line), worded(text, xid=str(code)), worded(f"GPU 2 has XID error {code}: {text}")]
    reports += [xid_event(f"{code}.SUB", message=line, isFatal=fatal) for fatal in (True, False)]
    wanted = code in rules.get("fatal_xids", ()) or (out and code not in rules.get("ignored_xids", ()))
    assert [bool(changes(report, node="n1", **rules)) for report in reports] == [wanted] * len(reports)


def test_nvsentinel_decides_what_the_table_does_not():
    assert changes(xid_event("163", isFatal=True))
    assert not changes(xid_event("149.NETIR_BER_EVENT"))
    assert changes(sentinel(checkName="RepeatedXIDErrorOnSameGPU", errorCode=["13"], isFatal=True))


def test_a_name_that_the_locale_could_not_decode_is_refused():
    with pytest.raises(BadInput, match="UTF-8 locale"):
        events("NVRM: Xid (PCI:0000:03:00): 79, gone", node="n\udcc5\udc93ud")


def test_a_request_for_a_reset_is_a_fault():
    line = (
        "NVRM: nvAssertOkFailedNoLog: Assertion failed: Reset required [NV_ERR_RESET_REQUIRED] (0x00000062)"
    )
    assert changes(line, line, node="n1") == [("node.failed", "n1", "xid/154/unknown")]


@pytest.mark.parametrize("gpu", ["0", None])
def test_an_all_clear_for_one_code_leaves_the_others(gpu):
    both, kept = (
        [xid_event(code, isFatal=True) for code in ("119", "163")],
        "nvsentinel/SysLogsXIDError/gpu:0/119",
    )
    assert still_open(*both, xid_event("163", gpu, isHealthy=True)) == {kept}
    assert still_open(xid_event("163", gpu, isHealthy=True), known={"n1": [kept]}) == {kept}
    for code in "119", None:
        assert still_open(xid_event(code, gpu, isHealthy=True), known={"n1": [kept]}) == set()


def test_a_fault_and_its_all_clear_agree_when_they_are_printed_apart():
    assert changes(xid_event("79", isFatal=True))[0][2] == changes(xid_event(None, isHealthy=True))[0][2]


def test_an_alert_closes_even_if_its_text_has_changed():
    assert still_open(worded("XID error 79"), worded("XID error 0", status="resolved")) == set()


@pytest.mark.parametrize(
    ("report", "said"),
    [
        (webhook(err_code="149"), "149 may be fatal"),
        (webhook(alertname="GpuSomethingNew"), "GpuSomethingNew names no fault"),
        (sentinel(isFatal=True, processingStrategy="LATER"), "LATER"),
        ("NVRM: Xid (PCI:0000:03:00): 170, new", "170 has no action"),
        ("NVRM: Xid of another form", "no Xid that Keelrack can read"),
    ],
)
def test_what_is_not_understood_is_counted(report, said):
    findings = ignored(report, report)
    (reason,) = findings.not_understood
    assert said in reason
    assert (findings.found, findings.ignored) == ([], {reason: 2})


@pytest.mark.parametrize(
    ("report", "kind"),
    [
        (webhook(err_code="79"), "alert/GpuXid"),
        (sentinel(isFatal=True, errorCode=["DBE"]), "nvsentinel/GpuMemWatch"),
        ("NVRM: Xid (PCI:0008:01:00): 79, GPU has fallen off the bus.", "xid/79"),
    ],
)
def test_a_faults_kind_names_no_device_and_is_the_same_in_a_journal_that_has_none(report, kind):
    (event,) = events(report, node="n1", known={})
    assert event.kind == kind != event.fault
    assert kind_of_fault(NodeFailed(node="n1", fault=event.fault)) == kind


def test_another_senders_fault_is_its_own_kind_unless_it_states_one():
    assert kind_of_fault(NodeFailed(node="n1", fault="site/psu/2")) == "site/psu/2"
    assert kind_of_fault(NodeFailed(node="n1", fault="site/psu/2", kind="power")) == "power"
