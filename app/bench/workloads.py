"""The workloads: the traffic that each one sends, and the goals that it is judged by.

Each workload draws all its text before it sends, so that timing cannot reorder the draws.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from time import perf_counter
from typing import Literal, NamedTuple

import msgspec

from app.bench.agent import agent
from app.bench.batch import batch
from app.bench.beside import background_alone, beside
from app.bench.client import OTHER_MODEL, Client, Reply
from app.bench.figures import Figures, RunResult, gap_figures, percentile, wait
from app.bench.follow_up import follow_up
from app.bench.messages import Message, assistant, system, user
from app.bench.replay import replay
from app.bench.texts import Texts
from app.core.errors import ConfigError

# The user can choose `chat` and `embed`. The others are fixed.
Model = Literal["chat", "embed", "fast", "granite", "experts", "attention", "window", "hybrid"]

_SAMPLED = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "ignore_eos": True}


class Goal(NamedTuple):
    """A figure by which a workload is judged, and the ratios to llama-server that it must reach."""

    figure: str
    against_defaults: float | None = None
    against_best: float | None = None
    # For a figure judged by itself: the worst acceptable value.
    bound: float | None = None
    # The ratio that it must reach to Corral with `pool.swap_linger = 0`.
    against_no_linger: float | None = None
    against_bare_loop: float | None = None


@dataclass(frozen=True)
class Workload:
    """A named pattern of traffic, with its goals."""

    name: str
    # Its last argument multiplies the number of concurrent requests.
    run: Callable[[Client, Texts, int], Awaitable[RunResult]]
    goals: tuple[Goal, ...]
    # llama-server's best flags for it, where those are not its defaults.
    best_flags: str = ""
    # The model that --peer gives it. A server at a URL uses its own.
    model: Model = "chat"
    # An untimed request that fills the cache. It draws from the same seed as `run`.
    prime: Callable[[Client, Texts], Awaitable[Reply]] | None = None
    # The server also has a copy of the model named `OTHER_MODEL`, and room for only one of them.
    swaps: bool = False
    # It sends under two API keys, and compares Corral only with itself.
    two_keys: bool = False
    # It measures an outcome and not a time, so one repetition is enough.
    once: bool = False
    # Both servers replace the model's template with one that drops a finished task's reasoning.
    drops_reasoning: bool = False


class _Customer(msgspec.Struct, forbid_unknown_fields=True):
    full_name: str
    age_in_years: int
    occupation: str
    home_city: str
    is_club_member: bool
    items_ordered: int


_CUSTOMER_FORMAT = {
    "type": "json_schema",
    "json_schema": {
        "name": "customer",
        "strict": True,
        "schema": msgspec.json.schema_components([_Customer])[1]["_Customer"],
    },
}


def _summary_request(texts: Texts, tokens: int) -> list[Message]:
    """Make a prompt of about `tokens` in all, counting the chat template and the instruction."""
    return [user(f"{texts.document(tokens - 38)}\n\nSummarize this in detail.")]


async def single(client: Client, texts: Texts, scale: int) -> RunResult:
    return RunResult([await client.chat([user(texts.essay_request())], 128) for _ in range(2)])


async def crowd(client: Client, texts: Texts, scale: int) -> RunResult:
    requests = [client.chat([user(texts.essay_request())], 64) for _ in range(16 * scale)]
    return RunResult(await asyncio.gather(*requests))


async def shared(client: Client, texts: Texts, scale: int) -> RunResult:
    instructions = system(texts.document(1000))
    requests = [client.chat([instructions, user(texts.question())], 24) for _ in range(16 * scale)]
    return RunResult(await asyncio.gather(*requests))


async def turns(client: Client, texts: Texts, scale: int) -> RunResult:
    instructions = system(texts.document(400))
    scripts = [[texts.question() for _ in range(3)] for _ in range(8 * scale)]
    replies = []

    async def converse(questions: list[str]) -> None:
        history = [instructions]
        for question in questions:
            reply = await client.chat([*history, user(question)], 24)
            history = [*reply.messages, assistant(reply.text)]
            replies.append(reply)

    await asyncio.gather(*map(converse, scripts))
    return RunResult(replies)


async def stall(client: Client, texts: Texts, scale: int) -> RunResult:
    """Measure how a long prompt delays running streams and a short prompt.

    The streams only probe the gaps, so they are cancelled and their tokens are not counted.
    """
    streams = [Reply([user(texts.essay_request())]) for _ in range(2 * scale)]
    long_prompt, short_prompt = _summary_request(texts, 2200), [user(texts.question())]
    async with asyncio.TaskGroup() as group:
        running = [group.create_task(client.fill(s, 1024, ignore_eos=True)) for s in streams]
        for stream in streams:
            await stream.begun.wait()
        arriving = group.create_task(client.chat(long_prompt, 8))
        await asyncio.sleep(0.3)
        short, long = await client.chat(short_prompt, 8), await arriving
        ended = perf_counter()
        for task in running:
            task.cancel()
    for stream in streams:
        # A stream that was starved until the end has a gap too.
        if not stream.finished:
            stream.arrivals.append(ended)
    waits = _waits(short_wait=short, long_wait=long)
    return RunResult([long, short, *(s for s in streams if s.error)], gap_figures(streams) | waits)


async def schema(client: Client, texts: Texts, scale: int) -> RunResult:
    replies = []
    for _ in range(6):
        prompt = [user(f"Extract the customer as JSON: {texts.biography()}")]
        reply = await client.chat(prompt, 200, response_format=_CUSTOMER_FORMAT)
        try:
            msgspec.json.decode(reply.text, type=_Customer)
        except msgspec.DecodeError as error:
            reply.error = reply.error or f"The reply does not match the schema: {error}"
        replies.append(reply)
    return RunResult(replies)


async def edit(client: Client, texts: Texts, scale: int, *, predicts: bool = False) -> RunResult:
    # Without an example, a small model often comments on the passage instead.
    example = user("Notice 12. We open at nine.")
    lesson = [system("Repeat the text exactly."), example, example | {"role": "assistant"}]
    replies = []
    for passage in [texts.document(150) for _ in range(2)]:
        fields = {"prediction": {"type": "content", "content": passage}} if predicts else {}
        replies.append(await client.chat([*lesson, user(passage)], 150, **fields))
    return RunResult(replies)


async def rework(client: Client, texts: Texts, scale: int) -> RunResult:
    """Measure imperfect copying: with no example, the model skips and changes sentences."""
    prompts = [f"Repeat this text exactly:\n\n{texts.similar_sentences(10)}" for _ in range(2)]
    return RunResult([await client.chat([user(prompt)], 150) for prompt in prompts])


async def lone(client: Client, texts: Texts, scale: int) -> RunResult:
    return RunResult([await client.chat([user(texts.essay_request())], 1000, **_SAMPLED)])


async def many(client: Client, texts: Texts, scale: int) -> RunResult:
    prompts = [[user(texts.essay_request())] for _ in range(32 * scale)]
    return RunResult(await asyncio.gather(*(client.chat(p, 200, **_SAMPLED) for p in prompts)))


async def ollama(client: Client, texts: Texts, scale: int) -> RunResult:
    """Send the same kind of traffic through Ollama's API and OpenAI's, on one server.

    The rounds are mirrored, so that a drift in the machine's speed costs both alike.
    """
    # Ollama's API cannot ignore the end token, so times are divided by the tokens that came.
    options = {name: value for name, value in _SAMPLED.items() if name != "ignore_eos"}
    chats = {"ollama": client.ollama_chat, "openai": client.chat}
    rounds = [
        (dialect, [[user(texts.essay_request())] for _ in range(32 * scale)])
        for dialect in 2 * ("ollama", "openai", "openai", "ollama")
    ]
    replies: list[Reply] = []
    seconds, tokens = dict.fromkeys(chats, 0.0), dict.fromkeys(chats, 0)
    for dialect, prompts in rounds:
        started = perf_counter()
        done = await asyncio.gather(*(chats[dialect](p, 200, **options) for p in prompts))
        seconds[dialect] += perf_counter() - started
        tokens[dialect] += sum(reply.generated_tokens for reply in done)
        replies += done
    if not all(tokens.values()):
        return RunResult(replies)
    cost = {dialect: seconds[dialect] / tokens[dialect] for dialect in chats}
    return RunResult(replies, {"ollama_cost": cost["ollama"] / cost["openai"]})


async def cold(client: Client, texts: Texts, scale: int) -> RunResult:
    return RunResult([await client.chat(_summary_request(texts, 2100), 4)])


async def first(client: Client, texts: Texts, scale: int) -> RunResult:
    """Measure what a server adds to a first token, where the model itself takes almost no time."""
    prompts = [[user(texts.essay_request())] for _ in range(20)]
    return RunResult([await client.chat(prompt, 4, **_SAMPLED) for prompt in prompts])


async def prime_deep(client: Client, texts: Texts) -> Reply:
    return await client.chat(_summary_request(texts, 3600), 1)


async def deep(client: Client, texts: Texts, scale: int) -> RunResult:
    return RunResult([await client.chat(_summary_request(texts, 3600), 96, **_SAMPLED)])


async def embed(client: Client, texts: Texts, scale: int) -> RunResult:
    pending = iter([texts.snippet() for _ in range(600 * scale)])
    replies = []

    async def send() -> None:
        for text in pending:
            replies.append(await client.embed(text))

    started = perf_counter()
    await asyncio.gather(*(send() for _ in range(32 * scale)))
    return RunResult(replies, {"texts_per_second": len(replies) / (perf_counter() - started)})


async def overfull(client: Client, texts: Texts, scale: int) -> RunResult:
    """Overfill a KV cache of 4,096 cells. Failed requests are the result here, and not errors."""
    prompts = [_summary_request(texts, 1050) for _ in range(4 * scale)]
    replies = await asyncio.gather(*(client.chat(p, 64, ignore_eos=True) for p in prompts))
    finished = [reply for reply in replies if not reply.error]
    return RunResult(finished, {"finished": 100 * len(finished) / len(replies)})


async def revive(client: Client, texts: Texts, scale: int) -> RunResult:
    """Measure a prefix's return from disk.

    The server must hold one model at a time, so that an embedding evicts the chat model.
    """
    evictions = [await client.embed(texts.snippet())]
    cold = await client.chat([system(texts.document(1970)), user(texts.question())], 8)
    evictions.append(await client.embed(texts.snippet()))
    revived = await client.chat([*cold.messages, assistant(cold.text), user("Please go on.")], 8)
    figures = _waits(cold_wait=cold, revived_wait=revived)
    if cold.arrivals and revived.arrivals:
        figures["revival"] = wait(cold) / wait(revived)
    return RunResult([cold, revived, *evictions], figures)


async def swap(client: Client, texts: Texts, scale: int) -> RunResult:
    """Two clients each want their own model, on a server that has room for one."""
    scripts = [[texts.essay_request() for _ in range(8)] for _ in range(2 * scale)]
    replies = []

    async def ask(model: str, prompts: list[str]) -> None:
        replies.extend([await client.chat([user(prompt)], 16, model=model) for prompt in prompts])

    await asyncio.gather(*map(ask, cycle([client.model, OTHER_MODEL]), scripts))
    return RunResult(replies)


async def full(client: Client, texts: Texts, scale: int) -> RunResult:
    """Fill nearly all of an 8,192-token context."""
    return RunResult([await client.chat(_summary_request(texts, 8000), 64)])


async def scrape(client: Client, texts: Texts, scale: int) -> RunResult:
    """Time /metrics under load. `footprint.py` adds the figures of the server's processes."""
    load = asyncio.gather(*(client.chat([user(texts.essay_request())], 24) for _ in range(8)))
    scrapes = []
    while not load.done():
        started = perf_counter()
        await client.http.fetch("/metrics")
        scrapes.append(perf_counter() - started)
        await asyncio.wait([load], timeout=0.1)
    return RunResult(load.result(), {"scrape": percentile(scrapes, 95)})


def _waits(**replies: Reply) -> Figures:
    return {name: wait(reply) for name, reply in replies.items() if reply.arrivals}


def _replay(model: Model, *, evict: bool) -> Workload:
    name = f"replay-{model}-evicted" if evict else f"replay-{model}"
    goals = (Goal("prefilled_per_new", bound=1.1),)
    return Workload(name, partial(replay, evict=evict), goals, model=model, swaps=evict, once=True)


def _beside(name: str, tier: str, most: float) -> Workload:
    goals = (Goal("chat_slowdown", bound=most), Goal("job_rate"))
    return Workload(name, partial(beside, tier=tier), goals, two_keys=True)


_REPLAYS = [
    _replay(model, evict=evict)
    for model in ("attention", "window", "hybrid")
    for evict in (False, True)
]
_SWAP_GOALS = (Goal("loads", against_no_linger=4), Goal("seconds", against_no_linger=2))
_STALL_GOALS = (Goal("gap_worst", 15, 1), Goal("short_wait", 8), Goal("long_wait", 1 / 1.35))
_PREDICTED_GOALS = (Goal("tokens_per_second", against_bare_loop=0.9),)
_FOLLOW_UP_GOALS = (Goal("prefilled_waiting", bound=80), Goal("follow_up_wait", 5))
_REVIVE_GOALS = (Goal("cold_wait"), Goal("revived_wait"), Goal("revival", bound=5))
_FOOTPRINT_GOALS = (
    Goal("health", bound=1.5),
    Goal("front_memory", bound=150),
    Goal("worker_memory", bound=120),
    # This allows one tick of the kernel's 10 ms CPU clock during the idle period.
    Goal("idle_cpu", bound=0.5),
    Goal("scrape", bound=0.02),
)
FOOTPRINT = "footprint"
# Workloads that share a model are adjacent, so that they can share servers too.
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", single, (Goal("tokens_per_second", 0.97, 0.97),)),
        Workload("crowd", crowd, (Goal("tokens_per_second", 1.15, 1),), "-np 16 -c 32768"),
        Workload("shared", shared, (Goal("seconds", 2.2, 1.5),), "-np 1"),
        Workload("turns", turns, (Goal("seconds", 1.3, 1.15),), "-np 8 -c 16384"),
        Workload("stall", stall, _STALL_GOALS, "-b 64"),
        Workload("schema", schema, (Goal("seconds", 2.5, 2.5),)),
        Workload("edit", edit, (Goal("tokens_per_second", 1.7, 1.5),), "--spec-default"),
        Workload("predicted", partial(edit, predicts=True), _PREDICTED_GOALS, "--spec-default"),
        Workload("rework", rework, (Goal("tokens_per_second", 1.8),)),
        Workload("follow-up", follow_up, _FOLLOW_UP_GOALS, drops_reasoning=True),
        _beside("beside", "default", 4),
        _beside("beside-flex", "flex", 1.5),
        Workload("flex", background_alone, (Goal("flex_rate", bound=0.95),), two_keys=True),
        Workload("batch", batch, (Goal("seconds", 2, 2),), "-np 16 -c 16384"),
        Workload("embed", embed, (Goal("texts_per_second", 1, 1),), model="embed"),
        Workload("overfull", overfull, (Goal("finished", bound=100),), once=True),
        Workload("revive", revive, _REVIVE_GOALS),
        Workload("swap", swap, _SWAP_GOALS, swaps=True),
        Workload("full", full, (Goal("seconds"),)),
        Workload("lone", lone, (Goal("tokens_per_second", 1.1),), model="fast"),
        Workload("first", first, (Goal("first_token_p50", 1 / 1.5),), model="fast"),
        Workload(
            "many", many, (Goal("tokens_per_second", None, 2.5),), "-np 32 -c 32768 -bs", "fast"
        ),
        Workload("ollama", ollama, (Goal("ollama_cost", bound=1.03),), model="fast"),
        Workload("granite", single, (Goal("tokens_per_second", 0.97),), model="granite"),
        Workload(
            "agent", agent, (Goal("seconds", None, 2.7),), "--spec-default -c 16384", "granite"
        ),
        Workload("cold", cold, (Goal("first_token_p50", 1),), model="granite"),
        Workload("deep", deep, (Goal("tokens_per_second", 1),), model="granite", prime=prime_deep),
        Workload("experts", single, (Goal("tokens_per_second", 0.97),), model="experts"),
        *_REPLAYS,
        Workload(FOOTPRINT, scrape, _FOOTPRINT_GOALS),
    )
}
# These workloads are meaningful on any server, however it is configured.
GENERAL = ("single", "crowd", "shared", "turns", "stall", "schema", "edit", "rework", "embed")
# A random model cannot close a JSON string, copy a passage or embed.
NEED_TRAINING = ("schema", "edit", "predicted", "rework", "embed", "revive")
# These are defined by the models and settings that --peer gives the servers.
_NEED_PEER = (
    "swap", "granite", "experts", "follow-up", "beside", "beside-flex", "flex",
    *(each.name for each in _REPLAYS), FOOTPRINT,
)  # fmt: skip


def models_of(workload: str) -> tuple[Model, ...]:
    """Name the models that --peer needs for a workload, the main one first."""
    return ("chat", "embed") if workload == "revive" else (WORKLOADS[workload].model,)


def choose(typed: Sequence[str], *, peer: bool, embedder: bool, random_model: bool) -> list[str]:
    """Return the workloads that were named, or else all that apply, in their usual order."""
    known = list(WORKLOADS)
    if random_model:
        usual = [name for name in GENERAL if name not in NEED_TRAINING]
    elif peer:
        usual = [name for name in known if name not in ("full", "batch")]
    else:
        usual = [name for name in GENERAL if embedder or name != "embed"]
    names = {name.strip().lower() for text in typed or usual for name in text.split(",")} - {""}
    if not names:
        raise ConfigError(f"--workloads names no workload. Choose from {', '.join(known)}.")
    if "replay" in names:
        names = names - {"replay"} | {workload.name for workload in _REPLAYS}
    if unknown := sorted(names - set(known)):
        raise ConfigError(f"There is no workload {unknown[0]}. Choose from {', '.join(known)}.")
    if not peer and (unfit := [name for name in _NEED_PEER if name in names]):
        raise ConfigError(
            f"`{unfit[0]}` needs --peer, which starts the servers that it is defined on."
        )
    if not (peer or embedder) and {"embed", "revive"} & names:
        raise ConfigError("`embed` and `revive` need --embedding-model.")
    if random_model and (unfit := [name for name in NEED_TRAINING if name in names]):
        raise ConfigError(f"`{unfit[0]}` needs a trained model. Leave it out, or use --model.")
    return [name for name in known if name in names]
