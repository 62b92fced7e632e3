"""Prints the schemas that Python libraries make, each with a value. It runs in their venv."""

import asyncio
import json
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

from mcp.server.mcpserver import MCPServer
from pydantic import BaseModel, Field, HttpUrl


class Colour(Enum):
    RED = "röd"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    kittens: list["Cat"] = []


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Count = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class Form(BaseModel):
    count: Count
    pet: Pet
    path: Path
    tags: set[str] = set()
    colour: Colour | None = None
    day: date | None = None
    moment: datetime | None = None
    wait: timedelta | None = None
    key: UUID | None = None
    site: HttpUrl | None = None
    point: tuple[float, float] = (0, 0)
    scores: dict[str, Annotated[float, Field(gt=0, le=1)]] = {}
    code: Annotated[str, Field(pattern=r"^[A-Z]{2}-\d+$")] = "AA-0"
    share: Decimal | None = None


VALUE = {
    "count": 2**63 - 1,
    "pet": {"kittens": [{}], "kind": "cat"},
    "path": "a/b.txt",
    "tags": ["x"],
    "colour": "röd",
    "day": "2024-02-29",
    "moment": "2024-02-29T10:00:00Z",
    "wait": "PT5M",
    "key": "123e4567-e89b-12d3-a456-426614174000",
    "site": "https://example.com/a",
    "point": [1.5, -2],
    "scores": {"a": 1e-05},
    "code": "NO-12",
    "share": 0.5,
}
Form.model_validate(VALUE)

server = MCPServer("test")


@server.tool()
def f(count: Count, pet: Pet, path: Path, tags: set[str] | None = None) -> None:
    pass


[listed] = asyncio.run(server.list_tools())
arguments = {name: VALUE[name] for name in ("count", "pet", "path", "tags")}
tool = listed.model_dump(by_alias=True)["inputSchema"]
print(
    json.dumps({"pydantic": [Form.model_json_schema(), VALUE], "MCP for Python": [tool, arguments]})
)
