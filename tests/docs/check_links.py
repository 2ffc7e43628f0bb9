"""Fails if a relative link leads to no file, or to no heading. Usage: check_links.py PAGE..."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path


def prose(page: Path) -> str:
    """The page with its code blocks blanked, so that lines keep their numbers."""
    text = page.read_text(encoding="utf-8")
    return re.sub(r"^ *```.*?```", lambda code: "\n" * code[0].count("\n"), text, flags=re.M | re.S)


def anchors(page: Path) -> set[str]:
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> Iterator[str]:
    for number, line in enumerate(prose(page).splitlines(), 1):
        for link in re.findall(r"\]\((?!\w+:)([^)]*)\)", line):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists():
                yield f"{page}:{number}: {link}: no such file"
            elif anchor and anchor not in anchors(target):
                yield f"{page}:{number}: {link}: no such heading"


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit("\n".join(fault for page in sys.argv[1:] for fault in broken_links(Path(page))) or 0)
