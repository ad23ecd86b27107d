"""How both demos speak."""

import anyio

from keelrack.cli.common.output import console, say, wants_json

_READING_S = 1.5


class Narrator:
    """Numbers the chapters, and says nothing under --json."""

    def __init__(self) -> None:
        self.console, self._chapters = console(), 0
        self.console.quiet = wants_json()

    def say(self, text: str = "", style: str = "") -> None:
        say(self.console, text, style)

    def chapter(self, title: str) -> None:
        if self._chapters:
            self.say()
        self._chapters += 1
        self.say(f"{self._chapters}. {title}", "bold")

    async def pause(self) -> None:
        """On a terminal, leave a moment to read."""
        if self.console.is_terminal and not self.console.quiet:
            await anyio.sleep(_READING_S)
