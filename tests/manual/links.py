"""Checks that each link within the manual leads to a file and a heading, and that the README lists each page."""

import re
import sys
from pathlib import Path


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


readme, pages = Path("README.md"), sorted(Path("docs").glob("*.md"))
faults = [f"README.md does not list {page}" for page in pages if f"({page})" not in readme.read_text()]
for page in [readme, *pages]:
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            faults.append(f"{page}: the link to {link} leads nowhere")
sys.exit("\n".join(faults) or None)
