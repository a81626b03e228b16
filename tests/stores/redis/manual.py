"""What docs/reference/redis.md tells operators to do."""

import re
from pathlib import Path

MANUAL = Path(__file__).parents[3] / "docs/reference/redis.md"


def permissions():
    return re.search(r"^ACL SETUSER dibs on >PASSWORD (.+)$", MANUAL.read_text(), re.MULTILINE)[1].split()
