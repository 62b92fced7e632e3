from app.core.events import Finished, Usage
from app.metrics.registry import MOST_PAIRS, KeyUsage, Metrics


def test_tokens_are_counted_for_each_pair_of_key_and_model():
    metrics = Metrics(["a", "b"], {"alice": "alice", "bob": "bob"})
    for model, key in [("a", "alice"), ("a", "alice"), ("b", "alice"), ("b", "made up")]:
        usage = Usage(prompt_tokens=5, cached_tokens=3, generated_tokens=2)
        metrics.meter(model, key, 0, 0).record(Finished(0, usage), now=1)
    lines = metrics.render().decode().splitlines()
    assert [line for line in lines if line.startswith("corral_key_model_prompt")] == [
        'corral_key_model_prompt_tokens_total{key="alice",model="a"} 10.0',
        'corral_key_model_prompt_tokens_total{key="alice",model="b"} 5.0',
        'corral_key_model_prompt_tokens_total{key="bob",model="a"} 0.0',
        'corral_key_model_prompt_tokens_total{key="bob",model="b"} 0.0',
        'corral_key_model_prompt_tokens_total{key="anonymous",model="a"} 0.0',
        'corral_key_model_prompt_tokens_total{key="anonymous",model="b"} 5.0',
    ]
    assert 'corral_key_model_cached_prompt_tokens_total{key="alice",model="a"} 6.0' in lines
    assert 'corral_key_model_generated_tokens_total{key="alice",model="a"} 4.0' in lines


def test_keys_that_come_and_go_leave_a_bounded_number_of_series():
    usage, keys = KeyUsage(), {"steady", *map(str, range(2 * MOST_PAIRS))}
    for number in range(2 * MOST_PAIRS):
        usage.counts(str(number), "m")
        usage.counts("steady", "m").prompt += 1
    assert len(usage.among(keys, {"m"})) == MOST_PAIRS
    [steady] = usage.among({"steady"}, {"m"}).values()
    assert steady.prompt == 2 * MOST_PAIRS
    assert not usage.among(keys, {"another"})
