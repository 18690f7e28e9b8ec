"""Imports and includes point one way. docs/internals/architecture.md has the layers."""

import ast
import re

import pytest

from tests.support.processes import ROOT

# What each part of the package may import, besides itself.
ALLOWED = {
    "_core": set(),
    "_jit": {"_core"},
    "_trace": {"_core"},
    "_ops": {"_core"},
    "_transforms": {"_core", "_jit", "_ops"},
    "sklearn": {"_core", "_ops"},
    "scanpy": {"_core", "_ops", "sklearn"},
    "flax": {"_core", "_ops"},
    "_info": {"_core", "_jit"},
    "_knn": {"_ops"},
}
# The other folders of cuda/ that a folder may include. All may include common/, and ffi/ anything.
NATIVE_ALLOWED = {
    "ops/kmeans": {"ops/distances", "ops/knn"},
    "ops/hdbscan": {"ops/distances", "ops/knn", "ops/top_k", "ops/umap"},
    "ops/knn": {"ops/distances", "ops/top_k"},
    "ops/leiden": {"ops/umap"},
    "ops/masks": {"ops/slices"},
    "ops/sparse": {"ops/distances", "ops/knn", "ops/top_k"},
    "fuse": {"ops/attention", "ops/transformer"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_part_of_the_package_has_a_layer():
    package = ROOT / "jaxops"
    parts = {x.relative_to(package).parts[0].removesuffix(".py") for x in package.rglob("*.py")}
    assert {part for part in parts if not part.startswith("__")} == set(ALLOWED)


@pytest.mark.parametrize("part", ALLOWED)
def test_imports_point_down(part):
    package = ROOT / "jaxops"
    for path in [*package.glob(f"{part}.py"), *package.glob(f"{part}/**/*.py")]:
        names = [f"{name}.".split(".") for name in imports(path)]
        used = {name[1] for name in names if name[0] == "jaxops"}
        assert used - {part} <= ALLOWED[part], path


def family(path):
    return re.match(r"(ops/)?\w+", path)[0]


def native_sources():
    folder = ROOT / "cuda"
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.*")}


def test_includes_point_down():
    for path, text in native_sources().items():
        if (own := family(path)) != "ffi":
            used = {family(header) for header in re.findall(r'#include "(.*)"', text)}
            assert used - {own, "common"} <= NATIVE_ALLOWED.get(own, set()), path


def test_each_family_has_its_namespace():
    for path, text in native_sources().items():
        if path.startswith("ops/"):
            opened = set(re.findall(r"^namespace (jaxops(?:::\w+)?)", text, re.MULTILINE))
            assert opened <= {f"jaxops::{path.split('/')[1]}"}, path


def test_no_test_imports_another():
    for path in (ROOT / "tests").rglob("*.py"):
        assert not [name for name in imports(path) if re.match(r"tests\..*\btest_", name)], path
