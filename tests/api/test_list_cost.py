"""pydantic builds an error for each bad item of a list: for a 2 MB body, a gigabyte of them."""

from app.api.bodies import Body
from app.api.routes import ROUTERS


def subclasses(kind):
    for child in kind.__subclasses__():
        yield child
        yield from subclasses(child)


def unbounded_lists(node, path):
    if isinstance(node, dict):
        if node.get("type") in ("list", "tuple") and not node.keys() & {"fail_fast", "max_length"}:
            yield path
        if node.get("type") == "model":
            path = node["cls"].__name__
        for key, child in node.items():
            if key not in ("metadata", "serialization"):
                is_field = isinstance(child, dict) and child.get("type") == "model-field"
                yield from unbounded_lists(child, f"{path}.{key}" if is_field else path)
    elif isinstance(node, list | tuple):
        for child in node:
            yield from unbounded_lists(child, path)


def test_every_list_in_a_body_stops_at_its_first_bad_item():
    assert ROUTERS, "importing the routes defines the bodies"
    bodies = list(subclasses(Body))
    assert len(bodies) > 10
    found = {path for body in bodies for path in unbounded_lists(body.__pydantic_core_schema__, "")}
    assert not found, f"These need Field(fail_fast=True): {sorted(found)}"
