"""What an MTP head gains for a lone stream: `python -m tests.head_speed`.

On a GPU a pass costs nearly the same for four tokens as for one. To get that on a CPU, the model is
deep and very thin, and llama.cpp builds its graph anew for every pass, with or without the head.
The head is constructed, not trained, to be wrong for a set share of tokens.
"""

import statistics
import tempfile
from pathlib import Path

from tests.e2e.server import serve
from tests.fakes.head_models import write_head_model

TOKENS, ROUNDS = 250, 3
SHAPE = {"layers": 64, "width": 32, "vocab_size": 2048, "mixing": 0.01}
KINDS = {"attention": "glm4moe", "hybrid": "qwen35"}
HEAD_ERRORS = {"usually right": 0.15, "never right": 1.0}


def seconds(server, model, prompt):
    body = {"model": model, "prompt": prompt, "max_tokens": TOKENS, "temperature": 0}
    # A salt of its own, so that no drafter learns from an earlier reply.
    body["cache_salt"] = str(prompt)
    before = server.metric("corral_decode_seconds_total", model=model)
    server.http.post("/v1/completions", json=body | {"ignore_eos": True}).raise_for_status()
    return server.metric("corral_decode_seconds_total", model=model) - before


def measure(folder, architecture):
    """For each head, the median ratio of speeds and the share of drafted tokens accepted."""
    files = {"none": {"holds": ("model",)}}
    files |= {name: {"head_errors": errors} for name, errors in HEAD_ERRORS.items()}
    settings = {"speculation": True, "devices": [], "cache_tokens": 2048, "max_sequences": 4}
    models = {}
    for name, head in files.items():
        path = write_head_model(Path(folder, f"{name}.gguf"), architecture, **SHAPE, **head)
        models[name] = {"source": str(path), **settings}
    with serve(models, env={"LLAMA_GRAPH_REUSE_DISABLE": "1"}) as server:
        # The first round only warms up.
        rounds = [
            {name: seconds(server, name, [ord("a") + index]) for name in models}
            for index in range(ROUNDS + 1)
        ][1:]
        for name in HEAD_ERRORS:
            drafted, accepted = (
                server.metric(f"corral_drafter_{each}_tokens_total", model=name, drafter="mtp")
                for each in ("drafted", "accepted")
            )
            ratio = statistics.median(each["none"] / each[name] for each in rounds)
            yield name, ratio, f"{accepted:.0f} of {drafted:.0f}"


def main():
    print("| Model | Head | Speed against no head | Drafted tokens accepted |\n|---|---|---|---|")
    for kind, architecture in KINDS.items():
        with tempfile.TemporaryDirectory() as folder:
            for head, ratio, accepted in measure(folder, architecture):
                print(f"| {kind} | {head} | {ratio:.2f} | {accepted} |", flush=True)


if __name__ == "__main__":
    main()
