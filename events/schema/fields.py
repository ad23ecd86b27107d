"""Bounded field types that events and settings share."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta

from keelrack.events.schema import limits

# The codec checks names, since it can count bytes and say what is wrong. The extra schema tells
# publishers in other languages as much of the rule as JSON Schema can hold.
Name = Annotated[
    str,
    Meta(
        extra_json_schema={
            "minLength": 1,
            "maxLength": limits.NAME_BYTES,
            "pattern": r"^[^\u0000-\u001f\u007f-\u009f]*$",
        }
    ),
]
Labels = Annotated[dict[str, str], Meta(max_length=limits.LABELS)]
Levels = Annotated[tuple[Name, ...], Meta(max_length=limits.LEVELS)]
NodeCount = Annotated[int, Meta(ge=1, le=limits.JOB_NODES)]
SpareCount = Annotated[int, Meta(ge=0, le=limits.RACK_NODES)]
GpuCount = Annotated[int, Meta(ge=1, le=limits.NODE_GPUS)]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
JobCount = Annotated[int, Meta(ge=1, le=limits.CLUSTER_JOBS)]
JobId = Annotated[int, Meta(ge=1, le=limits.COUNTER)]
Percent = Annotated[int, Meta(ge=0, le=100)]
OutageCount = Annotated[int, Meta(ge=0, le=1_000)]
Priority = Annotated[int, Meta(ge=-limits.PRIORITY, le=limits.PRIORITY)]
Seconds = Annotated[int, Meta(ge=0, le=limits.SECONDS)]
PositiveSeconds = Annotated[int, Meta(ge=1, le=limits.SECONDS)]
Time = Annotated[datetime, Meta(tz=True)]
ExitCode = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
Recovery = Literal["restart", "hot", "slice"]
Signal = Literal["TERM", "INT", "HUP", "QUIT", "USR1", "USR2"]
QueueOrder = Literal["fair", "fifo"]
Generation = Annotated[int, Meta(ge=1, le=limits.COUNTER)]
