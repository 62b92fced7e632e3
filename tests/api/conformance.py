"""Judges Responses and Anthropic replies by those APIs' published schemas.

llm-comply ships the OpenAPI documents of Open Responses and Anthropic. Its copy of OpenAI's is
older than custom tools, so OpenAI's schema is the types that its SDK is generated with.
"""

import json
from functools import cache
from importlib.metadata import distribution
from typing import get_args

from pydantic import ValidationError

DONE = "[DONE]"
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class Judge:
    """Reads the records of `tests/e2e/recorder.py` as they are written."""

    def __init__(self, file):
        self._file = file
        self._unfinished = b""
        self._endings = {}

    def new_faults(self):
        *lines, self._unfinished = (self._unfinished + self._file.read()).split(b"\n")
        records = map(json.loads, lines)
        found = (f"{each['path']}: {fault}" for each in records for fault in self._faults(**each))
        return list(dict.fromkeys(found))

    def _faults(self, id, path, status, is_stream, text, is_last):
        is_anthropic = path.startswith("/v1/messages")
        if not is_stream:
            # A redirect has no body, and nor has the reply to a client that has left.
            if status not in (307, 499):
                yield from body_faults(path, status, json.loads(text))
            return
        ending = self._endings.pop(id, [])
        for frame in filter(None, text.split("\n\n")):
            *names, data = frame.splitlines()
            if not names and data == f"data: {DONE}":
                ending = [*ending[-1:], DONE]
                continue
            event = json.loads(data.removeprefix("data: "))
            ending = [event["type"]]
            if names != [f"event: {event['type']}"]:
                yield f"{event['type']} is sent as {names}"
            yield from (anthropic_event_faults if is_anthropic else responses_event_faults)(event)
        endings = [[last, DONE] for last in _LAST_EVENTS]
        if not is_last:
            self._endings[id] = ending
        elif ending not in ([["message_stop"], ["error"]] if is_anthropic else endings):
            yield f"the stream ends with {ending}"


def body_faults(path, status, body):
    if path.startswith("/v1/messages"):
        if status != 200:
            return _anthropic("ErrorResponse", body)
        return _anthropic("CountMessageTokensResponse" if "count" in path else "Message", body)

    from openai.types import ErrorObject, responses

    if status != 200:
        return _open_responses("ErrorPayload", body["error"]) + _openai(ErrorObject, body["error"])
    if path.endswith("/input_tokens"):
        return _openai(responses.InputTokenCountResponse, body)
    return _open_responses("ResponseResource", body) + _openai(responses.Response, body)


def anthropic_event_faults(event):
    # The schema leaves out these two, which Anthropic's guide to streaming describes.
    if event == {"type": "ping"}:
        return []
    return _anthropic("ErrorResponse" if event["type"] == "error" else "MessageStreamEvent", event)


def responses_event_faults(event):
    kind = event["type"]
    if kind not in _openai_events():
        return [f"OpenAI has no event {kind}"]
    faults = _openai(_openai_events()[kind], event)
    if kind.startswith("response.custom_tool_call_input."):
        return faults
    # The two APIs have different names for the events of raw reasoning. We use OpenAI's.
    kind = kind.replace(".reasoning_text.", ".reasoning.")
    return faults + _open_responses(_open_responses_events()[kind], event | {"type": kind})


def _anthropic(name, value):
    """One reply serves both the plain route and `?beta=true`."""
    schemas = _anthropic_document()["components"]["schemas"]
    names = [name, f"Beta{name}"]
    if name == "MessageStreamEvent":
        mappings = (schemas[each]["discriminator"]["mapping"] for each in names)
        names = [each[value["type"]].rpartition("/")[2] for each in mappings]
    return [fault for each in names for fault in _check(_anthropic_document, each, value)]


def _open_responses(name, value):
    return _check(_open_responses_document, name, value)


def _openai(model, value):
    try:
        model.model_validate_json(json.dumps(value), strict=True)
    except ValidationError as invalid:
        # OpenAI itself sends this code, and Codex looks for it, but the SDK's list lacks it.
        errors = (each for each in invalid.errors() if each["input"] != "context_length_exceeded")
        return [f"OpenAI's {model.__name__} {each['loc']}: {each['msg']}" for each in errors]
    return []


def _check(document, name, value):
    errors = _validator(document, name).iter_errors(value)
    return [f"{name} {error.json_path}: {error.message[-300:]}" for error in errors]


@cache
def _validator(document, name):
    from jsonschema import Draft202012Validator

    schema = {"$ref": f"#/components/schemas/{name}", "components": document()["components"]}
    return Draft202012Validator(schema)


def _read(name):
    return json.loads(
        distribution("llm-comply").locate_file(f"llm_comply/specs/{name}.json").read_bytes()
    )


@cache
def _anthropic_document():
    document = _read("anthropic")
    # Anthropic's list of errors has this type for a 413, but its schema does not.
    for name in ("InvalidRequestError", "BetaInvalidRequestError"):
        types = {"enum": ["invalid_request_error", "request_too_large"]}
        document["components"]["schemas"][name]["properties"]["type"] = types
    return document


@cache
def _open_responses_document():
    """With room for what only OpenAI's API can ask for. Only OpenAI's types judge those parts."""
    document = _read("openresponses")
    schemas = document["components"]["schemas"]

    def of_type(*names):
        return {"type": "object", "required": ["type"], "properties": {"type": {"enum": names}}}

    schemas["Tool"]["oneOf"].append(of_type("custom", "namespace"))
    schemas["ItemField"]["oneOf"].append(of_type("custom_tool_call"))
    schemas["FunctionToolChoice"]["properties"]["type"]["enum"].append("custom")
    schemas["ReasoningEffortEnum"]["enum"] += ["minimal", "max"]
    # It allows only null here, and OpenAI only the request's schema.
    schemas["JsonSchemaResponseFormat"]["properties"]["schema"] = {"type": "object"}
    return document


@cache
def _open_responses_events():
    schemas = _open_responses_document()["components"]["schemas"]
    names = (name for name in schemas if name.endswith("StreamingEvent"))
    return {schemas[name]["properties"]["type"]["enum"][0]: name for name in names}


@cache
def _openai_events():
    from openai.types.responses import ResponseStreamEvent

    events = get_args(get_args(ResponseStreamEvent)[0])
    return {get_args(event.model_fields["type"].annotation)[0]: event for event in events}
