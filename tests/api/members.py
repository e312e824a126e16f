"""Prints the path of each member of the JSON document on standard input: members.py TOOL"""

import json
import sys


def paths(value, path=""):
    if isinstance(value, dict):
        for name, member in value.items():
            yield f"{path}.{name}"
            yield from paths(member, f"{path}.{name}")
    elif isinstance(value, list):
        for item in value:
            yield from paths(item, f"{path}[]")


for path in paths(json.load(sys.stdin)):
    print(sys.argv[1], "JSON", path)
