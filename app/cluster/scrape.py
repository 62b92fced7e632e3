"""Merges the replicas' metrics into one scrape, since a replica has no address of its own."""

from collections.abc import Mapping

from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families

from app.metrics.families import as_text


def merge(scrapes: Mapping[str, bytes]) -> bytes:
    """Join the replicas' samples, adding each one's name as the label `replica`."""
    merged: dict[str, Metric] = {}
    for replica, text in scrapes.items():
        for family in text_string_to_metric_families(text.decode()):
            empty = Metric(family.name, family.documentation, family.type)
            merged.setdefault(family.name, empty).samples += [
                sample._replace(labels={**sample.labels, "replica": replica})
                for sample in family.samples
            ]
    return as_text(merged.values())
