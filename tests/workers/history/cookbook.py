"""The queries of docs/history/cookbook.md, by heading."""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[3] / "docs"
PAGE = (DOCS / "history/cookbook.md").read_text()
QUERIES = dict(re.findall(r"^### (.+)\n\n```sql\n([^`]+)```", PAGE, re.MULTILINE))
