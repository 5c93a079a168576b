"""What is public is what the manual shows, and each module's `__all__` lists exactly that."""

import ast
import re
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import disrouter

ROOT = Path(__file__).parents[1]
PACKAGE = Path(disrouter.__file__).parent
PAGES = [path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]]


def listed():
    """The table of public names in the manual, as (module, name) pairs."""
    section = (ROOT / "docs/extending.md").read_text().partition("## Public names")[2]
    rows = re.findall(r"^\| `(disrouter[\w.]*)` \|(.*?)\|", section, re.MULTILINE)
    return {(module, name) for module, names in rows for name in re.findall(r"`(\w+)`", names)}


def test_every_all_is_the_manuals_list():
    declared = set()
    for path in PACKAGE.rglob("*.py"):
        if "__all__" in path.read_text():
            parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
            module = import_module(".".join(parts).removesuffix(".__init__"))
            declared |= {(module.__name__, name) for name in module.__all__}
    assert declared == listed()
    assert all(resolve_name(f"{module}.{name}") for module, name in declared)


def test_the_manuals_programs_import_only_public_names():
    blocks = [
        block for page in PAGES for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    ]
    imported = {
        (node.module, alias.name)
        for block in blocks
        for node in ast.walk(ast.parse(block))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("disrouter")
        for alias in node.names
    }
    assert len(imported) > 8
    assert imported <= listed()


def test_every_class_has_a_docstring():
    trees = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
    classes = [
        (name, n) for name, t in trees.items() for n in ast.walk(t) if type(n) is ast.ClassDef
    ]
    assert [(name, node.name) for name, node in classes if not ast.get_docstring(node)] == []
