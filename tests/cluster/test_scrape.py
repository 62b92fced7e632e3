from prometheus_client.parser import text_string_to_metric_families

from app.cluster.scrape import merge
from app.metrics.registry import Metrics


def families(text):
    return list(text_string_to_metric_families(text.decode()))


def test_each_family_appears_once_with_every_replicas_samples():
    one = Metrics(["m"], {"k": "k"}).render()

    merged = families(merge({"r1": one, "r2": one}))

    for alone, together in zip(families(one), merged, strict=True):
        assert (together.name, together.type) == (alone.name, alone.type)
        assert together.samples == [
            sample._replace(labels={**sample.labels, "replica": replica})
            for replica in ("r1", "r2")
            for sample in alone.samples
        ]
