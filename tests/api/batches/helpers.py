"""Batches as a client sees them, through the official SDK with its validation on."""

import json

from openai.types import Batch, FileObject

CHAT = "/v1/chat/completions"
ENDED = ("completed", "cancelled", "expired", "failed")


def line(custom_id, text="Hi", url=CHAT, **body):
    if url == CHAT:
        body = {"messages": [{"role": "user", "content": text}], **body}
    return {"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}


def jsonl(lines):
    return "".join(f"{each if isinstance(each, str) else json.dumps(each)}\n" for each in lines)


def upload(server, content, **options):
    data = content if isinstance(content, bytes) else jsonl(content).encode()
    return server.openai.files.create(file=("in.jsonl", data), **{"purpose": "batch", **options})


def submit(server, content, endpoint=CHAT, **options):
    file = content if isinstance(content, FileObject) else upload(server, content)
    options = {"completion_window": "24h", **options}
    return server.openai.batches.create(input_file_id=file.id, endpoint=endpoint, **options)


def wait(server, batch, condition=lambda batch: batch.status in ENDED):
    def look():
        reply = server.http.get(f"/v1/batches/{batch.id}").raise_for_status()
        current = Batch.model_validate_json(reply.content, strict=True)
        return current if condition(current) else None

    return server.wait_until(look, "the batch")


def answered(count):
    return lambda batch: batch.request_counts.completed >= count


def results(server, batch):
    """Once it has ended: the batch, its output and its errors, in the order of the input."""
    batch = wait(server, batch)

    def read(file_id):
        text = server.openai.files.content(file_id).text if file_id else ""
        return sorted(map(json.loads, text.splitlines()), key=lambda each: each["line"])

    output, errors = read(batch.output_file_id), read(batch.error_file_id)
    counts = batch.request_counts
    assert (counts.completed, counts.failed) == (len(output), len(errors))
    assert counts.total == len({each["id"] for each in output + errors}) == len(output + errors)
    return batch, output, errors


def ids(records):
    return [each["custom_id"] for each in records]
