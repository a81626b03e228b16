import ast
import graphlib
from pathlib import Path

import dibs.app


def imported_modules(path):
    """Yield every name that could be an imported module, even under TYPE_CHECKING or in a function."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = ".".join(filter(None, ["dibs.app" if node.level else "", node.module]))
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_the_modules_of_app_do_not_import_each_other_in_a_circle():
    files = Path(dibs.app.__file__).parent.glob("*.py")
    imports = {f"dibs.app.{path.stem}": set(imported_modules(path)) for path in files}
    # The package `dibs` imports the app, so importing it from here would close a circle too.
    imports["dibs"] = {"dibs.app.app"}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # This raises CycleError for a circle.
    assert order.index("dibs.app.refs") < order.index("dibs.app.handler") < order.index("dibs.app.app")
