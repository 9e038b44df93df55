"""The conventions of the package's source that no linter checks. docs/architecture.md gives them."""

import ast
import functools

import pytest
from paths import ROOT

PACKAGE = ROOT / "src/firstfault"
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
PRIVATE_PARTS = ("keras.src", "tensorflow.python", "tf_keras.src")


@functools.cache
def trees():
    found = {str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
    assert len(found) > 100
    return found


def nodes(kinds):
    return [(path, node) for path, tree in trees().items() for node in ast.walk(tree) if isinstance(node, kinds)]


def public_functions(owner):
    return [node for node in owner.body if isinstance(node, FUNCTIONS) and not node.name.startswith("_")]


def test_the_top_level_holds_only_public_modules():
    files = {path.name for path in PACKAGE.iterdir() if path.is_file()}
    public = {"aggregation.py", "extending.py", "keras.py", "optax.py"}
    assert files == {"__init__.py", "__main__.py", "py.typed", *public}


def test_every_module_class_and_public_function_has_a_docstring():
    """A method of a subclass needs none if a method of its name has one, as it then overrides that."""
    classes = nodes(ast.ClassDef)
    described = {node.name for _, owner in classes for node in public_functions(owner) if ast.get_docstring(node)}
    needing = [*trees().items(), *classes]
    needing += [(path, node) for path, tree in trees().items() for node in public_functions(tree)]
    for path, owner in classes:
        if not owner.name.startswith("_"):
            methods = public_functions(owner)
            known = described if owner.bases else {node.name for node in methods if ast.get_docstring(node)}
            needing += [(path, node) for node in methods if node.name not in known]
    missing = [(path, node) for path, node in needing if not ast.get_docstring(node)]
    overloads = [node for _, node in nodes(FUNCTIONS) if "overload" in map(ast.unparse, node.decorator_list)]
    assert [f"{path} {getattr(node, 'name', '')}" for path, node in missing if node not in overloads] == []


def test_only_guard_and_tolerate_swallow_any_exception():
    calls = [(path, call) for path, call in nodes(ast.Call) if ast.unparse(call.func).endswith("suppress")]
    broad = [(path, call) for path, call in calls if {"Exception", "BaseException"} & set(map(ast.unparse, call.args))]
    for path, handler in nodes(ast.ExceptHandler):
        catches_all = handler.type is None or ast.unparse(handler.type) in ("Exception", "BaseException")
        if catches_all and isinstance(handler.body[0], ast.Pass | ast.Continue):
            broad.append((path, handler))
    assert [f"{path}:{node.lineno}" for path, node in broad] == []


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow", "keras"])
def test_a_frameworks_private_imports_are_in_one_module(framework):
    imported = [(path, alias.name) for path, node in nodes(ast.Import) for alias in node.names]
    imported += [(path, f"{node.module}.{alias.name}") for path, node in nodes(ast.ImportFrom) for alias in node.names]
    own = [(path, name) for path, name in imported if name.startswith(f"{framework}.")]
    private = {path for path, name in own if "._" in name or name.startswith(PRIVATE_PARTS)}
    assert private == {f"_integrations/{framework}/compat.py"}
