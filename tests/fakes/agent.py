"""A scripted model that reasons and calls tools, which no small real model does by itself."""

import base64
import io
import json
from contextlib import contextmanager

from PIL import Image

from app.core.prompt import Text
from tests.e2e.server import serve_scripted
from tests.fakes.pool import Reply, jobs_of, write_script

TEMPLATE = """\
{%- if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or "" }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

SKU = {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]}
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"


def call(name, **arguments):
    text = json.dumps({"name": name, "arguments": arguments})
    return [
        "<tool_call>",
        "\n",
        *(text[i : i + 5] for i in range(0, len(text), 5)),
        "\n",
        "</tool_call>",
    ]


# The first whose `when` is anywhere in the prompt is given, so later turns come first.
REPLIES = [
    Reply(when="7 left", pieces=["There", " are", " seven."]),
    Reply(when="Ponder", pieces=["<think>", "Two", " and two.", "</think>", "Four", "."]),
    Reply(
        when="Check both", pieces=["Looking.", *call("stock", sku="A1"), *call("stock", sku="B2")]
    ),
    Reply(when="Check A1", pieces=call("stock", sku="A1")),
    Reply(when="Ask the shop", pieces=call("shop__stock", sku="A1")),
    Reply(when="Patch it", pieces=call("patch", input='-"a"\n+é')),
    Reply(when="Start a patch", pieces=call("patch", input="a long one")[:-3], then="wait"),
    Reply(when="Go on", pieces=["more "], endless=True),
    Reply(when="Stall", pieces=["So far"], then="wait"),
    Reply(when="Break", pieces=["Half"], then="fail"),
    Reply(when="Attack", pieces=[MARKUP, "\x1b[2J\u2028", "\n\n- **bold** `code`\n```\n<b>\n```"]),
    Reply(pieces=["Hello", " there", "."]),
]
CACHED_TOKENS = 4


def write_agent(path, **fields):
    defaults = {"replies": REPLIES, "chat_template": TEMPLATE, "cached_tokens": CACHED_TOKENS}
    return write_script(path, **{**defaults, "vision": True, "step_seconds": 0.001, **fields})


@contextmanager
def serve_agent(folder, others=None, **options):
    """Serves it as `agent`. The server's `last_job()` and `last_prompt()` say what it was sent."""
    source = write_agent(folder / "agent.json")
    with serve_scripted({"agent": source, **(others or {})}, **options) as server:
        server.last_job = lambda: jobs_of(source)[-1]
        server.last_prompt = lambda: "".join(
            segment.text if isinstance(segment, Text) else "[image]"
            for segment in server.last_job().prompt.segments
        )
        yield server


def png():
    buffer = io.BytesIO()
    Image.new("RGB", (48, 48), "teal").save(buffer, "PNG")
    return buffer.getvalue()


def png_base64():
    return base64.b64encode(png()).decode()


def named_events(lines):
    """The data of each event in a stream's lines. Its `event:` line must match its type."""
    name = None
    for line in lines:
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line.startswith("data: {"):
            data = json.loads(line.removeprefix("data: "))
            assert data["type"] == name
            yield data
