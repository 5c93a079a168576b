"""The direction of imports."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import disrouter

ROOT = Path(disrouter.__file__).parent
LAYERS = """
    __main__ api cli live pipeline stages serving report tracking evaluation artifacts outcomes
    routers agents training engines store tasks grading metrics
""".split()  # noqa: SIM905


def imports():
    """By module, and including those inside functions or only for type checking."""
    names = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in ROOT.rglob("*.py")}
    names = {name.removesuffix(".__init__"): path for name, path in names.items()}
    for name, path in names.items():
        found = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("disrouter."):
                module = node.module.removeprefix("disrouter.")
                found |= {
                    inner if (inner := f"{module}.{alias.name}") in names else module
                    for alias in node.names
                }
        yield name, found


def test_imports_point_down_and_never_in_a_circle():
    def depth(module):
        top = module.partition(".")[0]
        return LAYERS.index(top) if top in LAYERS else len(LAYERS)

    graph = dict(imports())
    assert [(a, b) for a in graph for b in graph[a] if depth(b) < depth(a)] == []
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)


def test_no_test_file_imports_another():
    texts = {path.name: path.read_text() for path in Path(__file__).parent.glob("*.py")}
    assert [n for n, text in texts.items() if re.search(r"^(from|import) test_", text, re.M)] == []
