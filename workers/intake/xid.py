"""NVIDIA's Xid and SXid errors: finding them in text, and the one table that judges them for every source."""

import re

from msgspec import Struct

from keelrack.workers.intake.findings import HealthRules, Ignored

# After the "Immediate Action" column of NVIDIA's Xid catalogue for GB200. 74 is older GPUs' NVLink error.
_FAULT = {46, 48, 62, 64, 74, 78, 79, 95, 109, 110, 119, 120, 140, 142, 143, 151, 155, 156, 158, 159}
_APPLICATION = {
    *(8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 75, 76, 77, 88, 89, 94, 139),
    *range(68, 73),
    *range(82, 87),
    *range(96, 106),
    *range(126, 136),
}
_HARMLESS = {0, 14, 37, 38, 43, 44, 45, 63, 66, 67, 92, 106, 107, 108, 121, 137, 141, 157, 160, 161}
_NVLINK_5 = range(144, 151)
_RECOVERY_ACTION_CHANGED = 154
_FELL_OFF_THE_BUS = 79
_FIRST_SXID = 10_000  # an NVSwitch's codes have five digits, so one table holds both kinds
_LINE_CHARS = 4_096  # the kernel's own lines are shorter

_PCI = r"(?P<pci>(?:[0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2})(?:\.[0-7])?"
_CODED = re.compile(
    rf"(?:NVRM:\s+|(?:nvidia-nvswitch\d*:\s+)?\bS)Xid\s+\((?:PCI:)?(?:{_PCI})?[^)]{{0,100}}\):\s*"
    r"(?P<code>[0-9]{1,5})\b[,;\s]*(?P<text>.*)",
    re.I,
)
_RESET_REQUIRED = re.compile(rf"NVRM:\s+(?:GPU\s+{_PCI})?(?P<text>.*NV_ERR_RESET_REQUIRED.*)", re.I)
_MENTION = re.compile(
    r"(?<![a-z])S?Xids?(?:\s?\(PCI[^)]{0,40}\))?(?:[\s:=#(_-]{0,4}(?:errors?|code|event|number|value|is)){0,3}"
    r"[\s:=#(_\"'`*-]{0,4}(?P<code>[0-9]{1,5})(?![0-9]|\s?(?:times|errors|events)\b)",
    re.I,
)
_CODE_WORD = re.compile(r"\bcode[\s:=#]{1,3}(?P<code>[0-9]{1,5})\b", re.I)
_SXID_DETAIL = re.compile(r"Severity \d|Data \{", re.I)
_PROCESS = re.compile(r"\bname=[^,]*")  # its owner chose it
_FALLEN = re.compile(
    rf"NVRM:\s+(?:GPU\s+(?:at\s+)?{_PCI}:?\s+(?:GPU\s+)?has\s+)?(?P<text>fallen off the bus)", re.I
)
_SYSLOG_HOST = re.compile(r"[0-9Z]\s+(?P<host>[\w.-]+)\s+kernel(?:\[0\])?:", re.I)
_FATAL = re.compile(r"(?<![a-z])fatal(?![a-z])", re.I)
_NOT_FATAL = re.compile(r"(?<![a-z])no[nt][-_ ]?fatal", re.I)
_NEW_ACTION = re.compile(r"\bto\s+(?:(?P<none>0x0+\b|\(?None\b)|0x|\()", re.I)


class Xid(Struct, frozen=True, kw_only=True):
    """One line's error. `host` is known only where syslog or journald put it in front."""

    code: int
    pci: str
    text: str
    host: str | None = None
    coded: bool = True  # false for a request for a reset, which is judged as Xid 154

    @property
    def fault(self) -> str:
        """The same for every line that one fault repeats."""
        return f"{_kind(self.code).lower()}/{self.code}/{self.pci}"

    @property
    def is_detail(self) -> bool:
        """The driver follows an SXid with lines of register values under the same code."""
        return is_sxid(self.code) and _SXID_DETAIL.match(self.text) is not None

    @property
    def reason(self) -> str:
        if not self.coded:
            return f"the driver asks for a GPU reset: {self.text[:200]}"
        device = "NVSwitch" if is_sxid(self.code) else "GPU"
        return f"{_kind(self.code)} {self.code} on {device} {self.pci}: {self.text[:200]}"


def why_no_fault(
    code: int, text: str, rules: HealthRules, called_fatal: bool | None = None
) -> Ignored | None:
    """None if the Xid takes its node out. Some codes depend on the `text` that came with them.

    `called_fatal` is the source's own opinion, which counts only where the site and the table have none.
    """
    name, text = f"{_kind(code)} {code}", _PROCESS.sub("", text)
    fatal, doubt = called_fatal, "has no action in NVIDIA's catalogue"
    if code in rules.ignored_xids or code in rules.fatal_xids:
        fatal = code not in rules.ignored_xids
    elif code in _APPLICATION:
        return Ignored(f"{name} is the application's error, not the GPU's")
    elif code in _FAULT or code in _HARMLESS:
        fatal = code in _FAULT
    elif code == _RECOVERY_ACTION_CHANGED:
        fatal = not action["none"] if (action := _NEW_ACTION.search(text)) else called_fatal is not False
    elif code in _NVLINK_5 or is_sxid(code):
        fatal = False if _NOT_FATAL.search(text) else True if _FATAL.search(text) else called_fatal
        doubt = "may be fatal, but the report does not say"
    if fatal is None:
        return Ignored(f"{name} {doubt}; --fatal-xid {code} makes it a fault", understood=False)
    return None if fatal else Ignored(f"{name} needs no action")


def is_sxid(code: int) -> bool:
    return code >= _FIRST_SXID


def read_xid(line: str) -> Xid | None:
    """The error on a line of dmesg, journald, syslog or /dev/kmsg, if there is one."""
    line = line[:_LINE_CHARS]
    if found := _CODED.search(line):
        code = int(found["code"])
    elif found := _FALLEN.search(line):
        code = _FELL_OFF_THE_BUS
    elif found := _RESET_REQUIRED.search(line):
        code = _RECOVERY_ACTION_CHANGED
    else:
        return None
    host = _SYSLOG_HOST.search(line, 0, found.start())
    return Xid(
        code=code,
        pci=(found["pci"] or "unknown").lower(),
        text=found["text"].strip(),
        host=host["host"] if host else None,
        coded=found.re is not _RESET_REQUIRED,
    )


def mentioned_xids(text: str) -> list[tuple[int, str]]:
    """The codes in prose such as "reported XID error 79", each with the text up to the next."""
    text = text[:_LINE_CHARS]
    found = list(_MENTION.finditer(text))
    if not found and (xid := read_xid(text)):
        return [(xid.code, xid.text)]
    if not found and "xid" in text.lower():
        found = list(_CODE_WORD.finditer(text))
    starts = [0, *(each.start() for each in found[1:]), len(text)]
    return [(int(each["code"]), text[starts[at] : starts[at + 1]]) for at, each in enumerate(found)]


def _kind(code: int) -> str:
    return "SXid" if is_sxid(code) else "Xid"
