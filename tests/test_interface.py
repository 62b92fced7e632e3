"""Pins the names that users rely on: routes, fields, flags, config keys, metrics, Python names.

A release may add names, but must not drop or change one. After adding one, run
`UPDATE_SNAPSHOT=1 pytest tests/test_interface.py` and commit the change to interface.txt.
"""

import ast
import os
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import typer
from prometheus_client.parser import text_string_to_metric_families

from app.cli.main import app as cli
from app.config.problems import all_keys
from app.config.settings import Settings
from app.core.devices import GpuReading
from app.main import create_app
from tests.fakes.pool import FakeDevices, scripted_pool, write_script

SNAPSHOT = Path(__file__).with_name("interface.txt")
PYTHON_NAMES = {
    "app.main": "create_app",
    "app.config.settings": "Settings",
    "app.cluster.deployment": "build",
}


def fields(schema, components, path="", seen=()):
    """Yields (path of an object, one of its fields), through references, unions and lists."""
    if reference := schema.get("$ref"):
        if reference not in seen:
            target = components[reference.rpartition("/")[2]]
            yield from fields(target, components, path, (*seen, reference))
        return
    for branch in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from fields(branch, components, path, seen)
    if "items" in schema:
        yield from fields(schema["items"], components, f"{path}[]", seen)
    for name, inner in schema.get("properties", {}).items():
        yield path, name
        yield from fields(inner, components, f"{path}.{name}", seen)


def api_names(document):
    components = document["components"]["schemas"]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield "routes", route
            for parameter in operation.get("parameters", ()):
                yield f"{route} {parameter['in']}", parameter["name"]
            bodies = {
                "request": operation.get("requestBody", {}),
                "reply": operation["responses"]["200"],
            }
            for side, body in bodies.items():
                for content in body.get("content", {}).values():
                    yield from fields(content.get("schema", {}), components, f"{route} {side}")


def flag_names():
    for name, command in typer.main.get_command(cli).commands.items():
        yield "commands", name
        verbs = {f"{name} {verb}": each for verb, each in getattr(command, "commands", {}).items()}
        for typed, each in {name: command, **verbs}.items():
            flags = (flag for one in each.params for flag in (*one.opts, *one.secondary_opts))
            yield from ((f"corral {typed}", flag) for flag in flags if flag.startswith("-"))


def config_names():
    return ((f"config [{'.'.join(key[:-1])}]", key[-1]) for key in all_keys() if key[1:])


def metric_names(text):
    for family in text_string_to_metric_families(text):
        if family.name.startswith("corral_"):
            name = f"{family.name}_total" if family.type == "counter" else family.name
            labels = sorted(
                {label for sample in family.samples for label in sample.labels} - {"le"}
            )
            yield "metrics", f"{name}{{{','.join(labels)}}} {family.type}"


def python_names():
    """Signatures are read from the source, because importing the deployment needs Ray."""
    for module, name in PYTHON_NAMES.items():
        tree = ast.parse(Path(find_spec(module).origin).read_text())
        [node] = [node for node in tree.body if getattr(node, "name", None) == name]
        if isinstance(node, ast.ClassDef):
            members = (member for member in node.body if isinstance(member, ast.AnnAssign))
            signature = f"(*, {', '.join(map(ast.unparse, members))})"
        else:
            signature = f"({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}"
        yield "python", f"{module}:{name}{signature}"


def render(names):
    groups = defaultdict(set)
    for group, name in names:
        groups[group].add(name)
    return "".join(
        f"{group}\n" + "".join(f"  {name}\n" for name in sorted(groups[group]))
        for group in sorted(groups)
    )


async def test_the_interface_matches_its_snapshot(tmp_path):
    settings = Settings(models={"m": {"source": write_script(tmp_path / "m.json")}})
    app = create_app(settings, make_pool=scripted_pool)
    pool, metrics = app.state.pool, app.state.metrics
    # Some series exist only with a loaded model or a GPU.
    metrics.watch(pool.statuses, FakeDevices([GpuReading("CUDA0", 1, 2, 0.5, 40, 100)]))
    async with pool:
        await pool.load("m")
        scrape = metrics.render().decode()

    names = [*api_names(app.openapi()), *flag_names(), *config_names(), *metric_names(scrape)]
    current = render([*names, *python_names()])
    if os.environ.get("UPDATE_SNAPSHOT"):
        SNAPSHOT.write_text(current)
    assert current == SNAPSHOT.read_text(), __doc__
