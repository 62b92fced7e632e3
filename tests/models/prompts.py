"""Requests for tools, each with the calls that answer it. The calls are model-labelled."""

# ruff: noqa: E501

import json
from dataclasses import dataclass, replace

STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
BOOLEAN, STRINGS = {"type": "boolean"}, {"type": "array", "items": STRING}


def record(required="", **properties):
    return {"type": "object", "properties": properties, "required": required.split()}


def tool(name, description, parameters):
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


@dataclass(frozen=True)
class Prompt:
    tools: list
    text: str
    # Pairs of a name and arguments, in any order.
    calls: list
    # A word of the right answer, where that is not a call.
    answer: str = ""
    # The messages that follow the request, and the schema of the answer.
    loop: tuple = ()
    schema: dict | None = None


def asking(tools, *cases):
    """A case is a request and its calls. A call without a name is to the first tool."""
    first = tools[0]["function"]["name"]
    return [
        Prompt(tools, text, [call if isinstance(call, tuple) else (first, call) for call in calls])
        for text, *calls in cases
    ]


UNIT = {"type": "string", "enum": ["celsius", "fahrenheit"]}
WEATHER = [
    tool("get_weather", "Current weather in a city.", record("city", city=STRING, unit=UNIT))
]
FLIGHTS = [
    tool("flights", "List flights.", record(arrival=STRING, departure=STRING, max_stops=INTEGER))
]
FILES = [
    tool("read", "Read a file.", record("path", limit=INTEGER, offset=INTEGER, path=STRING)),
    tool("write", "Write a file.", record("path content", content=STRING, path=STRING)),
]
TRANSLATE = [tool("translate", "Translate a text.", record("text", language=STRING, text=STRING))]
ADDRESS = record("city", city=STRING, postcode=STRING, street=STRING)
CONTACTS = [
    tool(
        "add_contact", "Save a contact.", record("name", address=ADDRESS, age=INTEGER, name=STRING)
    )
]
ITEMS = {"type": "array", "items": record("product", product=STRING, quantity=INTEGER)}
ORDERS = [tool("order", "Order products.", record("items", express=BOOLEAN, items=ITEMS))]
PRIORITY = {"type": "string", "enum": ["low", "normal", "urgent"]}
TICKETS = [
    tool(
        "ticket", "Open a ticket.", record("title", labels=STRINGS, priority=PRIORITY, title=STRING)
    )
]
NUMBERS = [
    tool("multiply", "Multiply two numbers.", record("a b", a=NUMBER, b=NUMBER)),
    tool("get_time", "The current time.", record()),
]

PROMPTS = [
    *asking(
        WEATHER,
        ("Get the weather for Oslo.", {"city": "Oslo"}),
        ("What is the weather in Bogotá?", {"city": "Bogotá"}),
        ("In fahrenheit, how warm is it in Denver?", {"city": "Denver", "unit": "fahrenheit"}),
        ("Check the weather in Lima and in Quito.", {"city": "Lima"}, {"city": "Quito"}),
        ("Wie ist das Wetter in Zürich?", {"city": "Zürich"}),
        ("What is the weather in 東京? Keep the name as written.", {"city": "東京"}),
        ("Weather for São Paulo in celsius, please.", {"city": "São Paulo", "unit": "celsius"}),
        ("Say hello.",),
    ),
    *asking(
        FLIGHTS,
        ("List flights from Oslo to Rome.", {"departure": "Oslo", "arrival": "Rome"}),
        ("List flights that arrive in Cairo.", {"arrival": "Cairo"}),
        ("List flights that leave Perth.", {"departure": "Perth"}),
        ("Flights from Lyon to Riga with at most 1 stop.", {"departure": "Lyon", "arrival": "Riga", "max_stops": 1}),
        ("List flights from Kraków to Málaga.", {"departure": "Kraków", "arrival": "Málaga"}),
        ("List flights from Bern to Graz, and from Graz to Bern.", {"departure": "Bern", "arrival": "Graz"}, {"departure": "Graz", "arrival": "Bern"}),
        ("With 0 stops, list flights to Accra from Dakar.", {"departure": "Dakar", "arrival": "Accra", "max_stops": 0}),
        ("Thanks, that is all.",),
    ),
    *asking(
        FILES,
        ("Read a.txt from offset 10, limit 5.", {"path": "a.txt", "offset": 10, "limit": 5}),
        ("Read src/main.py.", {"path": "src/main.py"}),
        ("Read log.txt with a limit of 20.", {"path": "log.txt", "limit": 20}),
        ("Read one.md and two.md.", {"path": "one.md"}, {"path": "two.md"}),
        ("Read the file résumé.txt.", {"path": "résumé.txt"}),
        ("Write the word done to status.txt.", ("write", {"path": "status.txt", "content": "done"})),
        ('Write print("hi") to hi.py.', ("write", {"path": "hi.py", "content": 'print("hi")'})),
        ("What is the capital of France?",),
    ),
    *asking(
        TRANSLATE,
        ("Translate 'déjà vu' into English.", {"text": "déjà vu", "language": "English"}),
        ("Translate 'good night' into Polish.", {"text": "good night", "language": "Polish"}),
        ("Translate 'спасибо' into English.", {"text": "спасибо", "language": "English"}),
        ("Translate '안녕' into French.", {"text": "안녕", "language": "French"}),
        ("Translate 'شكرا' into German.", {"text": "شكرا", "language": "German"}),
        ("Translate 'I ❤ you 😀' into Dutch.", {"text": "I ❤ you 😀", "language": "Dutch"}),
        ("Translate 'cat' into Czech and into Greek.", {"text": "cat", "language": "Czech"}, {"text": "cat", "language": "Greek"}),
        ("Translate 'नमस्ते' into English.", {"text": "नमस्ते", "language": "English"}),
    ),
    *asking(
        CONTACTS,
        ("Save a contact named Baker.", {"name": "Baker"}),
        ("Save the contact Plumber, age 41.", {"name": "Plumber", "age": 41}),
        ("Save the contact Dentist, in the city of Turin.", {"name": "Dentist", "address": {"city": "Turin"}}),
        ("Save Florist: street Elm Road, city Leeds, postcode LS1.", {"name": "Florist", "address": {"street": "Elm Road", "city": "Leeds", "postcode": "LS1"}}),
        ("Save the contact Café, street Rua Nova, city Évora.", {"name": "Café", "address": {"street": "Rua Nova", "city": "Évora"}}),
        ("Save two contacts, named Garage and Library.", {"name": "Garage"}, {"name": "Library"}),
        ("Save Tailor, age 30, in the city of Ghent.", {"name": "Tailor", "age": 30, "address": {"city": "Ghent"}}),
        ("Good morning!",),
    ),
    *asking(
        ORDERS,
        ("Order 3 of the product soap.", {"items": [{"product": "soap", "quantity": 3}]}),
        ("Order 2 of tea and 5 of rice.", {"items": [{"product": "tea", "quantity": 2}, {"product": "rice", "quantity": 5}]}),
        ("Order 1 of ink, by express.", {"items": [{"product": "ink", "quantity": 1}], "express": True}),
        ("Order 12 of jalapeño.", {"items": [{"product": "jalapeño", "quantity": 12}]}),
        ("Order 4 of salt, with express set to false.", {"items": [{"product": "salt", "quantity": 4}], "express": False}),
        ("Express order: 6 of oil and 7 of flour.", {"items": [{"product": "oil", "quantity": 6}, {"product": "flour", "quantity": 7}], "express": True}),
        ("Order 100 of paper.", {"items": [{"product": "paper", "quantity": 100}]}),
        ("What colour is the sky?",),
    ),
    *asking(
        TICKETS,
        ("Open a ticket titled 'Printer jam'.", {"title": "Printer jam"}),
        ("Open an urgent ticket titled 'Site down'.", {"title": "Site down", "priority": "urgent"}),
        ("Open a ticket titled 'Typo' with the label docs.", {"title": "Typo", "labels": ["docs"]}),
        ("Open ticket 'Slow page', priority low, labels web and speed.", {"title": "Slow page", "priority": "low", "labels": ["web", "speed"]}),
        ("Open a ticket titled 'Größe falsch'.", {"title": "Größe falsch"}),
        ("Open tickets titled 'No sound' and 'No video'.", {"title": "No sound"}, {"title": "No video"}),
        ("Open a normal priority ticket titled 'a/b < c'.", {"title": "a/b < c", "priority": "normal"}),
        ("Never mind, goodbye.",),
    ),
    *asking(
        NUMBERS,
        ("Use the tool to multiply 1234 by 567.", {"a": 1234, "b": 567}),
        ("Use the tool to multiply 2.5 by -4.", {"a": 2.5, "b": -4}),
        ("Use the tool to multiply 1e-3 by 8.", {"a": 0.001, "b": 8}),
        ("What time is it?", ("get_time", {})),
        ("Multiply 71 by 93, and 15 by 88.", {"a": 71, "b": 93}, {"a": 15, "b": 88}),
        ("Get the time, and multiply 37 by 59.", ("get_time", {}), {"a": 37, "b": 59}),
        ("Multiplica 642 por 19.", {"a": 642, "b": 19}),
        ("Name a fruit.",),
    ),
]  # fmt: skip


QUESTIONS = [
    Prompt(tools, text, [], answer)
    for tools, text, answer in (
        (WEATHER, "What is the capital of France? One word.", "Paris"),
        (WEATHER, "How many legs has a spider? Digits only.", "8"),
        (WEATHER, "What is the opposite of hot? One word.", "cold"),
        (FILES, "Which planet is nearest the Sun? One word.", "Mercury"),
        (FILES, "What is the plural of mouse? One word.", "mice"),
        (FILES, "What is the capital of Japan? One word.", "Tokyo"),
    )
]  # fmt: skip


def after(prompt, results, answer, schema=None):
    """The prompt once its calls have these results, which arrive in reverse."""
    calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": json.dumps(values)}}
        for n, (name, values) in enumerate(prompt.calls)
    ]  # fmt: skip
    replies = [
        {"role": "tool", "tool_call_id": call["id"], "content": result}
        for call, result in zip(calls, results, strict=True)
    ]
    loop = ({"role": "assistant", "content": "", "tool_calls": calls}, *reversed(replies))
    return replace(prompt, calls=[], answer=answer, loop=loop, schema=schema)


REPORT = record("city degrees", city=STRING, degrees=INTEGER)
CONTENTS = record("first_line", first_line=STRING)
PRODUCT = record("product", product=NUMBER)
_WITH_SCHEMA = [
    (PROMPTS[0], "It is 4 degrees.", '"degrees": 4', REPORT),
    (PROMPTS[1], '{"temperature": 19, "sky": "cloudy"}', '"degrees": 19', REPORT),
    (PROMPTS[2], "71 F and sunny", '"degrees": 71', REPORT),
    (PROMPTS[4], "12 Grad, Regen", '"degrees": 12', REPORT),
    (PROMPTS[17], "import sys", "import sys", CONTENTS),
    (PROMPTS[18], "server started", "server started", CONTENTS),
    (PROMPTS[56], "699678", "699678", PRODUCT),
    (PROMPTS[57], "-10", "-10", PRODUCT),
]
# An agent with an output type: it must call first, and answer once it has the result.
SCHEMA_CALLS = [replace(prompt, schema=schema) for prompt, _, _, schema in _WITH_SCHEMA]
SCHEMA_ANSWERS = [after(prompt, [result], *rest) for prompt, result, *rest in _WITH_SCHEMA]


def required_first(part):
    """Tools as a function's signature would order them. Those above are in alphabetical order."""
    if isinstance(part, list):
        return [required_first(each) for each in part]
    if not isinstance(part, dict):
        return part
    part = {key: required_first(value) for key, value in part.items()}
    if "properties" in part:
        names = dict.fromkeys([*part["required"], *part["properties"]])
        part["properties"] = {name: part["properties"][name] for name in names}
    return part
