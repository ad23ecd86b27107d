"""Users' regular expressions. RE2 matches in linear time, and these bounds keep its compiler quick too."""

from collections.abc import Callable

import re2

from keelrack.events.errors import InvalidEvent

PATTERN_BYTES = 256
_PROGRAM_BYTES = 128 * 1024  # what repeats such as `.{1000}` may unfold to


def compile_pattern(pattern: str) -> Callable[[bytes], int | None]:
    """A function that gives the end of the first match in some output. `^` and `$` hold at each line."""
    text = pattern.encode(errors="replace")
    if len(text) > PATTERN_BYTES:
        raise InvalidEvent(f"`run.progress_pattern` is {len(text):,} bytes; the limit is {PATTERN_BYTES}")
    if rb"\p" in text.replace(rb"\\", b"").lower():  # each takes as long to compile as a whole pattern
        raise InvalidEvent(r"`run.progress_pattern` may not use Unicode classes such as \pL")
    options = re2.Options()
    options.max_mem, options.log_errors, options.never_capture = _PROGRAM_BYTES, False, True
    try:
        compiled = re2.compile(b"(?m)" + text, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace").replace("(?m)", "", 1)
        raise InvalidEvent(
            "`run.progress_pattern` is not a regular expression of RE2, which has no look-around "
            f"and no back-references: {cause}"
        ) from None
    return lambda output: found.end() if (found := compiled.search(output)) else None
