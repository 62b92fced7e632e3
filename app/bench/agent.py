"""The `agent` workload: tool loops, in which a trained model writes the calls."""

import asyncio

from app.bench.client import Client, Reply
from app.bench.figures import RunResult
from app.bench.messages import ToolCall, assistant, system, tool, tool_result, user
from app.bench.texts import Texts

TOOLS = [
    tool(
        "open_ticket",
        "Open a support ticket.",
        customer="string",
        city="string",
        product="string",
        problem="string",
    ),
    tool(
        "order_product",
        "Order a product for a customer.",
        customer="string",
        product="string",
        quantity="integer",
        city="string",
        delivery_day="string",
    ),
    tool(
        "book_visit",
        "Book a visit to a customer.",
        customer="string",
        city="string",
        day="string",
        month="string",
        team="string",
    ),
    tool(
        "send_message", "Send a message to a team.", team="string", subject="string", text="string"
    ),
]
# One step for each tool, in the same order.
_STEPS = (
    "Open a ticket for {person} in {city}, whose {product} has {fault}.",
    "Order {few} of the {product} for {person} in {city}, to be delivered on {day}.",
    "Book a visit by the {team} team to {person} in {city}, on a {day} in {month}.",
    'Send the {team} team a message with the subject "Faulty {product}" and the text '
    '"{person} in {city} has reported {fault}."',
)


async def agent(client: Client, texts: Texts, scale: int) -> RunResult:
    """Each result comes with the next step, since a small model cannot plan four by itself."""
    instructions = system(texts.document(600))
    cases = [texts.case(_STEPS) for _ in range(3 * scale)]
    replies: list[Reply] = []

    async def work(steps: list[str]) -> None:
        history = [instructions]
        for step in steps:
            history = [*history, user(step)]
            reply = await client.chat(history, 96, tools=TOOLS, tool_choice="auto")
            replies.append(reply)
            # Servers draw their ids at random, and a template may render them.
            calls = [
                ToolCall(f"call{len(history):03}{index:02}", *call)
                for index, call in enumerate(reply.tool_calls())
            ]
            results = (tool_result(call, '{"status": "done"}') for call in calls)
            history = [*history, assistant(reply.text, calls), *results]

    await asyncio.gather(*map(work, cases))
    return RunResult(replies, {"tool_calls": sum(len(reply.tool_calls()) for reply in replies)})
