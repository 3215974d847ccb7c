"""No package of hpcshard uses another's private names, or assigns to the engine's attributes."""

import ast
from collections import defaultdict

from support.launcher import ROOT

SOURCE = ROOT / "hpcshard"


def nodes():
    for path in SOURCE.glob("*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            yield path.relative_to(SOURCE), node


def name_defined_by(node):
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return getattr(node, "attr", None) or getattr(node, "id", None)
    return None


def test_private_names_stay_in_their_package():
    owners, uses = defaultdict(set), []
    for path, node in nodes():
        is_foreign = isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"
        if is_foreign:
            uses.append((path, node.attr))
        elif isinstance(node, ast.ImportFrom):
            uses += [(path, alias.name) for alias in node.names]
        else:
            owners[name_defined_by(node)].add(path.parts[0])
    private = [(path, name) for path, name in uses if name[0] == "_" and name[-2:] != "__"]
    assert private, "the search finds nothing"
    assert [(p, n) for p, n in private if owners[n] and p.parts[0] not in owners[n]] == []


def test_only_the_engine_assigns_to_its_attributes():
    assigned = [
        (path, ast.unparse(node))
        for path, node in nodes()
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    ]
    assert [(path, target) for path, target in assigned if "engine." in target] == []
