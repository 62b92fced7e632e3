"""lm-evaluation-harness scores one task through Corral and through PyTorch in float32."""

import json
from statistics import mean

import pytest

from tests.clients.conftest import HERE, MODEL, snippet
from tests.e2e.server import serve

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def score(run, tmp_path_factory):
    """Gives the accuracy, and the log-likelihoods of each question's answers."""

    def score(command):
        folder = tmp_path_factory.mktemp("scores")
        options = f'--include_path . --log_samples --output_path "{folder}"'
        run("sh", "-c", f"{command.strip()} {options}", cwd=HERE / "task")
        (log,) = folder.rglob("samples_*.jsonl")
        samples = sorted(map(json.loads, log.read_bytes().splitlines()), key=lambda s: s["doc_id"])
        likelihoods = [[float(value) for value, _ in s["filtered_resps"]] for s in samples]
        return mean(sample["acc"] for sample in samples), likelihoods

    return score


@pytest.fixture(scope="module")
def pytorch(score, original_model):
    model = f'--model hf --model_args "pretrained={original_model},dtype=float32" --device cpu'
    return score(f"lm_eval {model} --tasks facts --batch_size 8")


# Errors are in nats, for a whole answer. F16 has almost no noise, so it is what checks the server.
@pytest.mark.parametrize(
    ("quantization", "mean_limit", "worst_limit"), [("F16", 0.02, 0.1), ("Q8_0", 0.25, 1.5)]
)
def test_scores_match(score, pytorch, quantization, mean_limit, worst_limit):
    with serve({"chat": {"source": f"{MODEL}:{quantization}", "preload": True}}) as server:
        accuracy, ours = score(snippet("lm-evaluation-harness", server).replace("TASK", "facts"))
    their_accuracy, theirs = pytorch

    questions = list(zip(ours, theirs, strict=True))
    errors = [abs(a - b) for mine, other in questions for a, b in zip(mine, other, strict=True)]
    agreed = sum(mine.index(max(mine)) == other.index(max(other)) for mine, other in questions)
    print(
        f"\n{quantization}: accuracy {accuracy:.3f} against {their_accuracy:.3f}; "
        f"same answer to {agreed} of {len(questions)}; error of {len(errors)} log-likelihoods: "
        f"mean {mean(errors):.3f}, worst {max(errors):.3f}"
    )
    assert mean(errors) < mean_limit
    assert max(errors) < worst_limit
    # Noise may flip a near tie.
    assert agreed >= len(questions) - 2
