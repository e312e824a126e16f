"""Checks our header against UCX's installed ones.

    layout.py OURS UCX_1_22 UCX_1_13 SCRATCH      (three include folders, and one to work in)

What to check is read from UCX's headers: their debug information, macros and prototypes. It becomes
a program that prints one fact a line, which is built against both headers. So what ours lacks fails
to compile, and what differs shows as a line.
"""

import re
import subprocess
import sys
from pathlib import Path

from elftools.elf.elffile import ELFFile

OPENING = "#include <ucp/api/ucp.h>\n#include <stddef.h>\n"
# UCP's own headers count whole. Of the services' headers, which they include, these parts count:
# the types that UCP's declarations use, and the macros that their users need.
SERVICE_MACROS = re.compile(r"UCS_(PTR_|STATUS_|IS_|BIT$|MASK$|CPU_)")
# What macros with arguments must give.
EXPRESSIONS = [
    "ucp_dt_make_contig(12)",
    "ucp_dt_make_iov()",
    "ucp_dt_make_sgl()",
    "UCP_VERSION(1, 13)",
    "UCS_BIT(63)",
    "UCS_MASK(40)",
    "({ ucs_cpu_set_t s; UCS_CPU_ZERO(&s); UCS_CPU_SET(65, &s); UCS_CPU_SET(67, &s);"
    " UCS_CPU_CLR(65, &s); ((unsigned long *)&s)[1]; })",
    *(
        f"{macro}(UCS_STATUS_PTR({value}))"
        for macro in ("UCS_PTR_IS_ERR", "UCS_PTR_IS_PTR", "UCS_PTR_STATUS", "UCS_PTR_RAW_STATUS")
        for value in (0, 1, 4096, -1, -100, -101)
    ),
    *(
        f"{macro}({value})"
        for macro in ("UCS_STATUS_IS_ERR", "UCS_IS_LINK_ERROR", "UCS_IS_ENDPOINT_ERROR")
        for value in (1, 0, -39, -40, -59, -60, -89, -90)
    ),
]
# What UCX itself has moved since 1.13.
MOVED = re.compile(r"UCS_MEMORY_TYPE_(LAST|UNKNOWN)")
TAGS = {f"DW_TAG_{long}_type": short for long, short in
        (("structure", "struct"), ("union", "union"), ("enumeration", "enum"))}

scratch = Path(sys.argv[4])


def gcc(include, source, *flags):
    (scratch / "probe.c").write_text(OPENING + source)
    command = ["gcc", "-w", "-I", include, scratch / "probe.c", *flags]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def name_of(entry):
    name = entry.attributes.get("DW_AT_name")
    return name and name.value.decode()


def type_of(entry):
    return entry.get_DIE_from_attribute("DW_AT_type") if "DW_AT_type" in entry.attributes else None


def spell(entry):
    """A type as C, or None for one that has no name."""
    if entry is None:
        return "void"
    if name := name_of(entry):
        return f"{TAGS.get(entry.tag, '')} {name}".strip()
    if entry.tag in TAGS or (inner := spell(type_of(entry))) is None:
        return None
    inner = f"__typeof__({inner})"
    if entry.tag == "DW_TAG_array_type":
        return f"{inner}[{next(entry.iter_children()).attributes['DW_AT_upper_bound'].value + 1}]"
    if entry.tag == "DW_TAG_subroutine_type":
        return f"{inner}({', '.join(spell(type_of(p)) for p in entry.iter_children()) or 'void'})"
    return inner + {"DW_TAG_pointer_type": " *", "DW_TAG_const_type": " const"}[entry.tag]


class Facts:
    """The integer expressions that describe one version's interface."""

    def __init__(self, include):
        self.constants, self.offsets, self.shapes = [], [], []
        self.seen = set()
        self.read_prototypes(include)
        self.read_types(include)
        self.read_macros(include)

    def read_prototypes(self, include):
        gcc(include, "", "-fsyntax-only", "-aux-info", scratch / "prototypes")
        pattern = r"/ucp/api/\S+ \*/ extern (.*?(\w+) \(.*);"
        self.functions = {name: text for text, name in
                          re.findall(pattern, (scratch / "prototypes").read_text())}
        for name, text in self.functions.items():
            self.compatible(f"__typeof__({name})", text.replace(f"{name} (", "(", 1))

    def read_types(self, include):
        uses = "".join(f"__typeof__({name}) *use_{name};\n" for name in self.functions)
        gcc(include, uses, "-c", "-g", "-fno-eliminate-unused-debug-types", "-o", scratch / "probe.o")
        with open(scratch / "probe.o", "rb") as file:
            for entry in next(ELFFile(file).get_dwarf_info().iter_CUs()).get_top_DIE().iter_children():
                names = [name_of(entry)]
                if entry.tag == "DW_TAG_enumeration_type":
                    names += map(name_of, entry.iter_children())
                if any(re.match("(use_)?ucp_", name or "", re.IGNORECASE) for name in names):
                    self.visit(entry)

    def read_macros(self, include):
        self.macros, file = [], ""
        for line in gcc(include, "", "-E", "-dD").splitlines():
            if marker := re.match(r'# \d+ "(.*)"', line):
                file = marker[1]
            elif macro := re.match(r"#define (\w+)(\(?)\s*(\S?)", line):
                name, has_arguments, has_value = macro.groups()
                if has_value and ("/ucp/api/" in file or SERVICE_MACROS.match(name)):
                    self.macros.append(name)
                    if not has_arguments:
                        self.constants.append(name)

    def compatible(self, ours, theirs):
        self.shapes.append(f"__builtin_types_compatible_p({ours}, {theirs})")

    def visit(self, entry):
        """Describes a type of UCX's, and all that it refers to."""
        if entry is None or entry.offset in self.seen:
            return
        self.seen.add(entry.offset)
        name = name_of(entry)
        if name and not re.match("(use_)?uc[ps]_", name):
            return
        if entry.tag == "DW_TAG_enumeration_type":
            self.constants += map(name_of, entry.iter_children())
        else:
            for part in (entry, *entry.iter_children()):
                self.visit(type_of(part))
        if entry.tag == "DW_TAG_typedef":
            if target := spell(type_of(entry)):
                self.compatible(name, target)
            else:
                self.measure(name, type_of(entry))
        elif entry.tag in TAGS and name:
            self.measure(spell(entry), entry)

    def measure(self, name, entry):
        if "DW_AT_byte_size" in entry.attributes:
            self.shapes += [f"sizeof({name})", f"_Alignof({name})"]
            if entry.tag != "DW_TAG_enumeration_type":
                self.measure_fields(name, entry, "")

    def measure_fields(self, name, entry, path):
        for field in entry.iter_children():
            place = path + name_of(field)
            value = f"(({name} *)0)->{place}"
            self.offsets += [f"offsetof({name}, {place})", f"sizeof({value})"]
            if spelling := spell(type_of(field)):
                self.compatible(f"__typeof__({value})", spelling)
            else:
                self.measure_fields(name, type_of(field), place + ".")


def evaluate(include, expressions, macros):
    source = "".join(f"#ifndef {name}\n#error {name} is missing\n#endif\n" for name in macros)
    lines = "".join(f'printf("%lld\\n", (long long)({text}));\n' for text in expressions)
    gcc(include, f"{source}int main(void) {{\n{lines}}}\n", "-o", scratch / "probe")
    return subprocess.check_output(scratch / "probe", text=True).split()


def compare(version, ours, theirs, expressions, macros=()):
    values = zip(expressions, *(evaluate(i, expressions, macros) for i in (ours, theirs)), strict=True)
    wrong = [f"{text} is {got}, and {expected} in UCX {version}"
             for text, got, expected in values if got != expected]
    print(*wrong, f"UCX {version}: {len(expressions) - len(wrong)} facts agree, {len(wrong)} differ",
          sep="\n")
    return not wrong


def main(ours, newest, oldest):
    new, old = Facts(newest), Facts(oldest)
    for facts in new, old:
        assert min(map(len, (facts.functions, facts.constants, facts.offsets))) > 100, "misread"
    (scratch / "functions").write_text("".join(f"{name}\n" for name in sorted(new.functions)))

    kept = [text for text in old.constants + old.offsets if text not in old.macros]
    kept = [text for text in kept if not MOVED.fullmatch(text)]
    every = new.constants + new.offsets + new.shapes + EXPRESSIONS
    return compare("1.22", ours, newest, every, new.macros) & compare("1.13", ours, oldest, kept)


try:
    sys.exit(0 if main(*sys.argv[1:4]) else 1)
except subprocess.CalledProcessError:
    sys.exit("the header lacks something that UCX's has")
