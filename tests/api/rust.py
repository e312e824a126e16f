"""Prints the public Rust API, one fact a line, from rustdoc's pages: rust.py FOLDER CRATE...

What a release may add, such as a method, or a variant of a non-exhaustive enum, is a line of its own.
The names of parameters are left out. Rustdoc's JSON would need a nightly compiler.
"""

import html
import re
import sys
from pathlib import Path

MEMBER = re.compile(
    r'<h2 id="(?P<part>[^"]+)"'
    r'|<section id="(?!main-content)(?P<id>[^"]+)"(?:(?!</section>).)*?<h\d class="code-header">(?P<code>.*?)</h\d>'
    r'|<span id="structfield\.[^"]+".*?<code>(?P<field>.*?)</code>',
    re.S,
)


def text(markup):
    markup = re.sub(r'<a href="#" class="tooltip".*?</a>|<summary.*?</summary>', "", markup, flags=re.S)
    words = " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup.replace("<div", " <div"))).split())
    words = words.replace("( ", "(").replace(", )", ")").rstrip(",")
    return re.sub(r"(?<=[( ])[a-z_0-9]+: ", "", words) if re.search(r"\bfn ", words) else words


def facts(page):
    declaration = text(re.search(r'<pre class="rust item-decl">(.*?)</pre>', page, re.S)[1])
    head = re.split(r" \{|\(/\*|; //", declaration)[0].replace("]pub", "] pub")
    # A limit may rise.
    yield head.split(" = ")[0] if head.startswith("pub const") else head
    part, owner, closed = "", "", []
    for found in MEMBER.finditer(page):
        if found["part"]:
            part = found["part"]
            continue
        code = found["field"] and "field " + text(found["field"]) or text(found["code"])
        is_header = (found["id"] or "").startswith("impl-")
        if part in ("fields", "variants") or part.startswith(("required-", "provided-")):
            yield ("variant " if part == "variants" else "") + code
            if not part.startswith("provided-"):
                closed.append(re.sub(r"^field ", "", found["id"] or code).split(":")[0].split(".")[-1])
        elif part == "synthetic-implementations":
            # Their conditions name private types.
            if re.search(r" (Send|Sync) for ", code):
                yield code.split(" where ")[0]
        elif part in ("implementations", "trait-implementations", "foreign-impls", "implementors"):
            if is_header:
                owner = code
                if part != "implementations" and not re.search(r"(StructuralPartialEq|Drop) for", code):
                    yield code
            elif part == "implementations" or code.startswith("type "):
                yield f"{owner} {{ {code} }}"
    if closed and "non_exhaustive" not in declaration and "private fields" not in declaration:
        yield "exactly " + ", ".join(closed)


def main(folder, *crates):
    for crate in crates:
        root = Path(folder, crate)
        listing = (root / "all.html").read_text().split('id="main-content"')[1]
        for link, name in re.findall(r'<li><a href="([^"]+)">([^<]+)</a>', listing):
            for fact in facts((root / link).read_text()):
                print(f"{crate}::{name}: {fact}")


main(*sys.argv[1:])
