"""The direction of imports, and the names that earlier releases offered."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from hydra.utils import get_object

import disrouter
from disrouter.moved import MODULES

ROOT = Path(disrouter.__file__).parent
LAYERS = [
    *("__main__", "cli", "live", "pipeline", "stages", "planning", "tracking", "report"),
    *("evaluation", "routers", "agents", "training", "engines", "store", "tasks", "grading"),
    "metrics",
]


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


@pytest.mark.parametrize(
    ("former", "now"),
    [
        ("routers.automix.AutoMix", "routers.baselines.automix.AutoMix"),
        ("routers.forc.Forc", "routers.baselines.forc.Forc"),
        ("routers.frugalgpt.FrugalGpt", "routers.baselines.frugalgpt.FrugalGpt"),
        ("routers.graphrouter.GraphRouter", "routers.baselines.graphrouter.GraphRouter"),
        ("routers.routellm.RouteLlm", "routers.baselines.routellm.RouteLlm"),
        ("routers.Labelled", "routers.Outcomes"),
        ("routers.base.Labelled", "routers.Outcomes"),
        ("launch.Sweep", "cli.launch.Sweep"),
        ("benchmarks.catalogue.BENCHMARKS", "tasks.catalogue.BENCHMARKS"),
        ("engines.local.LocalEngine", "engines.hf.model.LoadedModel"),
    ],
)
def test_a_former_name_is_the_same_object(former, now):
    assert get_object(f"disrouter.{former}") is get_object(f"disrouter.{now}")


def test_every_former_module_imports():
    assert all(get_object(f"disrouter.{name}").__name__.endswith(name) for name in MODULES)
