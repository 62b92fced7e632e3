"""The `corral` command with real workers, whose replies follow the script in `AGENT_SCRIPT`.

Each reply is forced by a grammar that allows nothing else, so everything from the template to
the KV cache is real. What each turn was sent is added to the file `AGENT_TURNS`.
"""

import json
import os
from pathlib import Path
from unittest import mock

from llguidance import LLMatcher, LLTokenizer

from app.cli.main import main
from app.core.prompt import Image
from app.core.sampling import Grammar
from app.service import service
from app.service.jobs import make_job


def allows(grammar, text):
    matcher = LLMatcher(LLTokenizer("byte"), grammar.source, log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def scripted_job(leased, request, prompt, grammar, thinking):
    # A request without tools is a side task, such as naming the conversation.
    reply = "Done."
    if request.tools:
        script = json.loads(os.environ["AGENT_SCRIPT"])
        reply = script[sum(message.role == "assistant" for message in request.messages)]
        turn = {
            "id": leased.caller.request_id,
            "results": [str(m.content) for m in request.messages if m.role == "tool"],
            "images": sum(isinstance(segment, Image) for segment in prompt.segments),
            "reply_is_allowed": allows(grammar, reply),
            "broken_patch_is_allowed": allows(grammar, reply.replace("Begin Patch", "Start")),
        }
        with Path(os.environ["AGENT_TURNS"]).open("a") as turns:
            print(json.dumps(turn), file=turns)
    # With no choice at all to make, the engine would answer without prefilling.
    forced = Grammar(f'start: {json.dumps(reply)} "\\n"?', "tools")
    return make_job(leased, request, prompt, forced, thinking)


if __name__ == "__main__":
    with mock.patch.object(service, "make_job", scripted_job):
        main()
