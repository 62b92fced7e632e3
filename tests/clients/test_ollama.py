import os
import subprocess
import sys

import pytest

from tests.clients.conftest import HERE, snippet
from tests.clients.test_clients import ANSWER, assert_prints
from tests.e2e.server import ROOT, serve_scripted
from tests.fakes.pool import Reply, jobs_of, write_script
from tests.real_ollama import ollama_binary

pytestmark = pytest.mark.slow

BASICS = {"stream": ANSWER, "embed": "384"}
PYTHON = {
    "format": r'\{\s*"city":\s*"(Paris|Rome)"\s*\}',
    "list": "chat:latest embed:latest rerank:latest",
    "show": "completion tools",
    "ps": "chat:latest embed:latest.*",
}
TOOL_LOOPS = {
    "ollama": """
from ollama import Client
client, messages = Client(url), [{"role": "user", "content": "Check stock"}]
reply = client.chat("chat", messages, tools=[stock]).message
(call,) = reply.tool_calls
count = stock(**call.function.arguments)
result = {"role": "tool", "tool_name": call.function.name, "content": count}
print(client.chat("chat", [*messages, reply, result], tools=[stock]).message.content)
""",
    "langchain": """
from langchain_core.tools import tool
from langchain_ollama import ChatOllama
stock = tool(stock)
chat = ChatOllama(model="chat", base_url=url).bind_tools([stock])
reply = chat.invoke("Check stock")
(call,) = reply.tool_calls
print(chat.invoke(["Check stock", reply, stock.invoke(call)]).content)
""",
}
STOCK = '''
def stock(sku: str | int) -> str:
    """Count the items in stock."""
    return f"7 of {sku}"
'''


def example(heading, server):
    return snippet(heading, server, "ollama.md", "http://127.0.0.1:11434")


def test_python(run, real_server):
    assert_prints(run("python", "-c", example("Python", real_server)), BASICS | PYTHON)


def test_langchain(run, real_server):
    assert_prints(run("python", "-c", example("LangChain", real_server)), BASICS)


def test_javascript(run, real_server):
    code = example("JavaScript", real_server)
    assert_prints(run("node", "--input-type=module", "-e", code, cwd=HERE / "node"), BASICS)


@pytest.mark.parametrize("client", TOOL_LOOPS)
def test_a_tool_loop(run, tmp_path, client):
    call = ["<tool_call>", '\n{"name": "stock", "arguments": {"sku": "A1"}}\n', "</tool_call>"]
    replies = [Reply(when="7 of A1", pieces=["Seven."]), Reply(pieces=call)]
    script = write_script(tmp_path / "chat", replies=replies)
    with serve_scripted({"chat": script}) as server:
        output = run("python", "-c", f"url = {server.url!r}{STOCK}{TOOL_LOOPS[client]}")
    assert output == "Seven.\n"
    assert jobs_of(script)[0].grammar.relaxed == ()


def test_the_command_line(tmp_path):
    """It may look for updates or accounts, so it runs with only loopback and an empty home."""
    ollama = ollama_binary()
    from tests import real_models

    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    driver = [sys.executable, "-m", "tests.clients.ollama_session"]
    done = subprocess.run(
        [*isolated, *driver, ollama, real_models.chat_model().model, tmp_path],
        cwd=ROOT,
        env={"PATH": f"{os.defpath}:/usr/sbin:/sbin", "HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
