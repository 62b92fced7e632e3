"""An MTP head's drafts against those that llama-server logs for the same files."""

import asyncio
import os
import re

import httpx2
import pytest

from app.bench.servers import ServerProcess
from app.engine.runner import BatchEntry
from tests.engine.rig import job
from tests.fakes.head_models import ARCHITECTURES, write_head_model
from tests.llama.heads import head_rig

pytestmark = pytest.mark.slow

PROMPT = [*b"A head guesses the tokens that follow this prompt, three at a time."]
TOKENS = 120
FLAGS = (
    "--spec-type draft-mtp --spec-draft-n-max 3 --spec-draft-p-min 0 --parallel 1 --threads 1 "
    "--cache-type-k f32 --cache-type-v f32 --cache-type-k-draft f32 --cache-type-v-draft f32 "
    "--flash-attn off --device none --verbose"
)


async def peer_drafts(model, side_file, log):
    command = [os.environ["PEER"], "-m", str(model), *FLAGS.split()]
    command += ["--model-draft", str(side_file)] if side_file else []
    body = {"prompt": PROMPT, "n_predict": TOKENS, "temperature": 0, "ignore_eos": True}
    peer = ServerProcess(command, log, {})
    try:
        await peer.healthy()
        async with httpx2.AsyncClient(timeout=120, trust_env=False) as client:
            # A random model's bytes are not UTF-8, which the reply may be refused for.
            await client.post(f"{peer.url}/completion", json=body)
    finally:
        peer.close()
    drafts = []
    lines = log.read_text(errors="replace")
    for depth, token in re.findall(r"draft candidate +0, pos +(\d+): +(\d+)", lines):
        drafts += [[]] if depth == "0" else []
        drafts[-1].append(int(token))
    return drafts


def drafts_at_every_position(rig, head, reply):
    slot, drafts = rig.runner.capacity.slots - 1, []
    entry = BatchEntry(slot, 0, PROMPT, 0)
    for position, token in enumerate(reply, len(PROMPT)):
        rig.runner.launch([entry])
        rig.runner.collect()
        entry = BatchEntry(slot, position, [token], 1)
        drafts += head.draft([entry], 3)
    return drafts


@pytest.mark.parametrize(
    ("architecture", "apart"), [*((each, False) for each in ARCHITECTURES), ("qwen35", True)]
)
def test_the_drafts_are_llama_servers(tmp_path, architecture, apart):
    holds = ("model",) if apart else ("model", "head")
    model = write_head_model(tmp_path / "model.gguf", architecture, holds=holds)
    side_file = apart and write_head_model(tmp_path / "mtp.gguf", architecture, holds=("head",))
    theirs = asyncio.run(peer_drafts(model, side_file, tmp_path / "peer.log"))
    with head_rig(model, side_file=side_file, state_snapshots=3) as (rig, head):
        # Nothing is drafted until a plain step has been timed.
        rig.run([0], job(2, cache_salt="apart"))
        reply = [
            each.chosen.id for each in rig.logprobs(rig.run([*PROMPT], job(TOKENS, logprobs=0)))
        ]
        ours = [draft for _, draft in head.drafts]
        everywhere = drafts_at_every_position(rig, head, reply)
    assert TOKENS / 4 < len(ours) < TOKENS - 4, "some drafts must be right, and some wrong"
    if not rig.runner.capacity.snapshots and rig.runner.capacity.memory == "recurrent":
        # After a wrong draft each server computes tokens again, and then drafts at other places.
        # llama-server then gives its head the rejected token's hidden state, so a few differ.
        assert sum(draft in everywhere for draft in theirs) > 0.9 * len(theirs) > TOKENS / 5
    else:
        # The last drafts are cut to the tokens that are still wanted.
        assert ours[:-3] == theirs[: len(ours) - 3]
