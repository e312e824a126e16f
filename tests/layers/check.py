#!/usr/bin/env python3
"""Checks that the imports inside each crate point one way. Usage: check.py [--edges] CRATE...

An import is a path to an item, and it points at the file that defines the item, whatever re-exports
lie between. Declaring a module and re-exporting its items are not imports. The rules are:

- No files import each other, directly or through others.
- Neither do the folders and files that share a parent folder.
- A top-level module imports only those that precede it in `layers.txt`.
- A type's inherent methods are in the file that defines it, since a call of a method needs no import.

Unit tests and fuzz drivers may import anything. With --edges, it prints every import.
"""

import re
import sys
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

NOT_CODE = re.compile(r'//[^\n]*|/\*.*?\*/|r(#+)".*?"\1|"(?:\\.|[^"\\])*"|\'(?:\\.|[^\'\\])\'', re.S)
TEST_MODULE = re.compile(r"^#\[cfg\([^\n]*\btest\b[^\n]*\)\]\n(?:pub\S* )?mod \w+ \{.*?^\}", re.S | re.M)
USE = re.compile(r"^\s*(pub(?:\([^)]*\))? )?use ([^;]+);", re.M)
ITEM = re.compile(r"\b(?:struct|enum|union|trait|type|fn|const|static|macro_rules!) (?!fn\b|unsafe\b)(\w+)")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")
INHERENT_IMPL = re.compile(r"^impl(?:<(?:[^<>]|<[^<>]*>)*>)?\s+((?:\w+::)*\w+)(?![^{]*\sfor\s)[<\s]", re.M)


def flatten(tree, prefix=()):
    """Yields (path, name) for each leaf of a `use` tree."""
    head, brace, rest = tree.strip().partition("{")
    if not brace:
        target, _, alias = head.partition(" as ")
        path = prefix + tuple(filter(None, target.strip().split("::")))
        path = path[:-1] if len(path) > 1 and path[-1] == "self" else path
        if target.strip():
            yield path, alias.strip() or path[-1]
        return
    prefix += tuple(filter(None, head.strip().split("::")))
    depth = start = 0
    for index, char in enumerate(rest):
        depth += (char == "{") - (char == "}")
        if depth < 0 or char == "," and depth == 0:
            yield from flatten(rest[start:index], prefix)
            start = index + 1


class Module:
    def __init__(self, file):
        self.file = file
        text = TEST_MODULE.sub("", NOT_CODE.sub(" ", file.read_text()))
        self.uses = [(*leaf, bool(public)) for public, tree in USE.findall(text) for leaf in flatten(tree)]
        self.body = USE.sub("", text)
        self.words = set(re.findall(r"\w+", self.body))
        self.items = set(ITEM.findall(self.body))


class Crate:
    def __init__(self, root):
        self.modules = {}
        for file in sorted((root / "src").rglob("*.rs")):
            name = file.relative_to(root / "src").with_suffix("").parts
            if not {"tests", "fuzz", "testing"} & set(name):
                self.modules[name[:-1] if name[-1] in ("mod", "lib", "main") else name] = Module(file)

    def resolve(self, scope, path, seen=()):
        """Returns (module, whether the path names an item of it), or None outside the crate."""
        if not path:
            return scope, False
        name, rest = path[0], path[1:]
        step = {"crate": (), "super": scope[:-1], "self": scope}.get(name, scope + (name,))
        module = self.modules[scope]
        if step in self.modules and (rest or name not in module.items):
            return self.resolve(step, rest, seen)
        if (scope, name) in seen:
            return None
        seen += ((scope, name),)
        for used, alias, _ in module.uses:
            if alias == name:
                return self.resolve(scope, used + rest, seen)
        if name in module.items:
            return scope, True
        globs = (used[:-1] for used, alias, _ in module.uses if alias == "*")
        return next(filter(None, (self.resolve(scope, glob + path, seen) for glob in globs)), None)

    def imports(self):
        """Maps each pair of modules to the names that the first imports from the second."""
        edges = defaultdict(set)
        for scope, module in self.modules.items():
            paths = [tuple(path.split("::")) for path in PATH.findall(module.body)]
            paths += [used for used, alias, public in module.uses if not public or alias in module.words]
            if any(alias == "*" and not public for _, alias, public in module.uses):
                paths += [(word,) for word in module.words]
            for path in paths:
                target, is_item = self.resolve(scope, path) or (None, False)
                if is_item and target != scope:
                    edges[scope, target].add(next((part for part in path if part[0].isupper()), path[-1]))
        return edges

    def scattered_methods(self):
        for scope, module in self.modules.items():
            for path in set(INHERENT_IMPL.findall(module.body)):
                home, _ = self.resolve(scope, tuple(path.split("::"))) or (scope, True)
                if home != scope:
                    yield f"{module.file} has methods of {path}, which {self.modules[home].file} defines"


def cycles(edges):
    """Describes cycles until none is left. Each is cut at its edge with the fewest names."""
    edges = dict(edges)
    while True:
        graph = defaultdict(list)
        for source, target in sorted(edges):
            graph[target].append(source)
        try:
            return TopologicalSorter(graph).prepare()
        except CycleError as error:
            nodes = error.args[1]
            cut = min(zip(nodes, nodes[1:]), key=lambda edge: len(edges[edge]))
            names = ", ".join(sorted(edges.pop(cut)))
            yield f"{' -> '.join(map(show, nodes))}; {show(cut[0])} takes {names} from {show(cut[1])}"


def show(module):
    return "::".join(module) or "crate"


def faults(crate, layers):
    edges = crate.imports()
    siblings = defaultdict(set)
    for (source, target), names in edges.items():
        depth = next((i for i, (a, b) in enumerate(zip(source, target)) if a != b), None)
        if depth is not None:
            siblings[source[: depth + 1], target[: depth + 1]] |= names
        if depth == 0 and layers and {source[0], target[0]} <= set(layers):
            if layers.index(source[0]) < layers.index(target[0]):
                yield f"{show(source)} takes {', '.join(sorted(names))} from the later layer {show(target)}"
    for name in sorted({module[0] for module in crate.modules if module and layers} ^ set(layers)):
        yield f"{name} is only one of a top-level module and a layer"
    yield from (f"cycle: {cycle}" for cycle in dict.fromkeys([*cycles(edges), *cycles(siblings)]))
    yield from crate.scattered_methods()


def main(arguments):
    lines = (Path(__file__).parent / "layers.txt").read_text().splitlines()
    layers = {name: order.split() for name, _, order in (line.partition(":") for line in lines)}
    status = 0
    for root in (Path(argument) for argument in arguments if argument != "--edges"):
        crate = Crate(root)
        if not crate.modules:
            sys.exit(f"{root} has no source files")
        if "--edges" in arguments:
            for (source, target), names in sorted(crate.imports().items()):
                print(f"{show(source)} -> {show(target)}: {' '.join(sorted(names))}")
            continue
        for fault in faults(crate, layers.get(root.name, [])):
            print(f"{root}: {fault}", file=sys.stderr)
            status = 1
    return status


sys.exit(main(sys.argv[1:]))
