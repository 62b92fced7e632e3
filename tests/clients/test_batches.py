"""OpenAI's own SDKs run a batch of each kind, as its guide shows, on random weights."""

import json

import pytest

from tests.clients.conftest import HERE

pytestmark = pytest.mark.slow

BODIES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 4},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/v1/embeddings": {"input": ["pear", "plum"]},
}
OBJECTS = ("chat.completion", "text_completion", "response", "list")

PYTHON = """
import json, sys, time
from openai import NotFoundError, OpenAI

url, *paths = sys.argv[1:]
client = OpenAI(base_url=url, api_key="none", _strict_response_validation=True)

def start(path):
    with open(path, "rb") as lines:
        endpoint = json.loads(lines.readline())["url"]
        lines.seek(0)
        file = client.files.create(
            file=lines, purpose="batch", expires_after={"anchor": "created_at", "seconds": 3600}
        )
    file = client.files.wait_for_processing(file.id)
    assert file.expires_at - file.created_at == 3600
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h")

def finish(batch):
    while batch.status in ("validating", "in_progress", "cancelling"):
        time.sleep(0.1)
        batch = client.batches.retrieve(batch.id)
    return batch

def read(file_id):
    return [json.loads(line) for line in client.files.content(file_id).text.splitlines()]

*batches, long = map(start, paths)
client.batches.cancel(long.id)
for batch in map(finish, batches):
    (good,), (bad,) = read(batch.output_file_id), read(batch.error_file_id)
    print(batch.status, good["response"]["body"]["object"], bad["response"]["status_code"])
print(finish(long).status)
print([each.id for each in client.batches.list(limit=2)][0:5:4] == [long.id, batches[0].id])
uploads = client.files.list(purpose="batch", limit=2)
print(sum(client.files.delete(file.id).deleted for file in uploads))
try:
    client.files.retrieve(long.input_file_id)
except NotFoundError:
    print("gone")
"""

NODE = """
import fs from "node:fs";
import OpenAI from "openai";

const [baseURL, ...paths] = process.argv.slice(1);
const client = new OpenAI({ baseURL, apiKey: "none" });
const parse = (text) => text.trim().split("\\n").map((line) => JSON.parse(line));
const read = async (id) => parse(await (await client.files.content(id)).text());

async function finish(batch) {
  while (["validating", "in_progress", "cancelling"].includes(batch.status)) {
    await new Promise((resolve) => setTimeout(resolve, 100));
    batch = await client.batches.retrieve(batch.id);
  }
  return batch;
}

const batches = [];
for (const path of paths) {
  const { id } = await client.files.create({
    file: fs.createReadStream(path),
    purpose: "batch",
    expires_after: { anchor: "created_at", seconds: 3600 },
  });
  const file = await client.files.waitForProcessing(id);
  if (file.expires_at - file.created_at !== 3600) throw new Error("The expiry was ignored.");
  const endpoint = parse(fs.readFileSync(path, "utf8"))[0].url;
  const asked = { input_file_id: id, endpoint, completion_window: "24h" };
  batches.push(await client.batches.create(asked));
}
const long = batches.pop();
await client.batches.cancel(long.id);
for (const started of batches) {
  const batch = await finish(started);
  const [[good], [bad]] = [await read(batch.output_file_id), await read(batch.error_file_id)];
  console.log(`${batch.status} ${good.response.body.object} ${bad.response.status_code}`);
}
console.log((await finish(long)).status);
const listed = [];
for await (const batch of client.batches.list({ limit: 2 })) listed.push(batch.id);
console.log(listed[0] === long.id && listed[4] === batches[0].id ? "True" : "False");
let deleted = 0;
for await (const file of client.files.list({ purpose: "batch", limit: 2 })) {
  deleted += (await client.files.delete(file.id)).deleted;
}
console.log(String(deleted));
await client.files.retrieve(long.input_file_id).catch((error) => {
  if (error instanceof OpenAI.NotFoundError) console.log("gone");
});
"""


def write(path, url, bodies):
    lines = (
        {"custom_id": str(number), "method": "POST", "url": url, "body": body}
        for number, body in enumerate(bodies)
    )
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return path


@pytest.mark.parametrize(
    "program",
    [("python", "-c", PYTHON), ("node", "--input-type=module", "-e", NODE)],
    ids=["python", "node"],
)
def test_an_official_sdk_runs_batches(run, tiny_server, tmp_path, program):
    paths = [
        write(tmp_path / f"{number}.jsonl", url, [body, {**body, "model": "missing"}])
        for number, (url, body) in enumerate(BODIES.items())
    ]
    long = {"prompt": "Hi", "max_tokens": 200, "ignore_eos": True}
    paths.append(write(tmp_path / "long.jsonl", "/v1/completions", 5000 * [long]))

    output = run(*program, f"{tiny_server.url}/v1", *paths, cwd=HERE / "node")

    ended = [f"completed {name} 404" for name in OBJECTS]
    assert output.splitlines() == [*ended, "cancelled", "True", "5", "gone"]
