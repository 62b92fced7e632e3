"""Real coding agents read a file, open an image, edit the file, and answer a follow-up."""

import json
import platform
import re
import shutil
from itertools import pairwise
from pathlib import Path

import pytest

from tests.agents.model import write_model
from tests.agents.namespace import call_isolated
from tests.fakes.agent import call, png

pytestmark = pytest.mark.slow

MODULES = Path(__file__).parent / "node" / "node_modules"
PLATFORM = "linux-arm64" if platform.machine() == "aarch64" else "linux-x64"
# The packages' install scripts are not run, so two of these are the makers' binaries themselves.
PROGRAMS = {
    "codex": MODULES / "@openai/codex/bin/codex.js",
    "claude": MODULES / f"@anthropic-ai/claude-code-{PLATFORM}/claude",
    "opencode": MODULES / f"opencode-{PLATFORM}/bin/opencode",
}
TASK = "Read notes.txt, look at swatch.png, and correct the colour in the notes."
FOLLOW_UP = "Is that all?"
PATCH = """\
*** Begin Patch
*** Update File: notes.txt
@@
-The colour is "red".
+The colour is "teal".
*** End Patch
"""


def codex(notes, image):
    run = ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write"]
    calls = [
        call("exec_command", cmd=f"cat {notes}"),
        call("view_image", path=image),
        call("apply_patch", input=PATCH),
    ]
    return calls, [[*run, TASK], [*run, "resume", "--last", FOLLOW_UP]]


def claude(notes, image):
    run = ["--print", "--permission-mode", "acceptEdits"]
    calls = [
        call("Read", file_path=notes),
        call("Read", file_path=image),
        call("Edit", file_path=notes, old_string='"red"', new_string='"teal"'),
    ]
    return calls, [[*run, TASK], [*run, "--continue", FOLLOW_UP]]


def opencode(notes, image):
    calls = [
        call("read", filePath=notes),
        call("read", filePath=image),
        call("edit", filePath=notes, oldString='"red"', newString='"teal"'),
    ]
    return calls, [["run", TASK], ["run", "--continue", FOLLOW_UP]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


def run_isolated(agent, folder, **task):
    program, node = PROGRAMS[agent], shutil.which("node")
    assert node and program.exists(), f"{program} is missing. `make test-agents` installs it."
    for name in ("home", "tmp", "bin"):
        (folder / name).mkdir()
    (folder / "bin" / agent).symlink_to(program)
    (folder / "bin" / "node").symlink_to(node)
    task |= {"agent": agent, "folder": str(folder), "path": f"{folder / 'bin'}:/usr/bin:/bin"}
    report = call_isolated("tests.agents.isolated", **task)
    (folder / "report.json").write_text(json.dumps(report))
    return report


@pytest.mark.parametrize("with_key", [False, True], ids=["open", "key"])
@pytest.mark.parametrize("plan", [codex, claude, opencode])
def test_an_agent_does_a_task_and_never_prefills_twice(plan, with_key, model, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    notes, image = project / "notes.txt", project / "swatch.png"
    notes.write_text('The colour is "red".\n')
    image.write_bytes(png())
    calls, runs = plan(str(notes), str(image))
    answers = ["It is teal now.", "That is all."]
    script = [f"<think>Next.</think>{reply}" for reply in (*map("".join, calls), *answers)]

    report = run_isolated(
        plan.__name__, tmp_path, model=model, script=script, runs=runs, with_key=with_key
    )

    turns, output = report["turns"], report["output"]
    assert notes.read_text() == 'The colour is "teal".\n', output
    assert all(answer in output for answer in answers)
    assert "The colour is" in turns[1]["results"][0]
    assert [turn["images"] for turn in turns] == [0, 0, 1, 1, 1]
    assert all(turn["reply_is_allowed"] for turn in turns)
    assert turns[2]["broken_patch_is_allowed"] == (plan is not codex)
    assert not re.findall(r"method=POST .*status=[45].*", report["log"])

    requests = {request["id"]: request for request in report["requests"]}
    for before, after in pairwise(requests[turn["id"]] for turn in turns):
        assert before["outcome"] == after["outcome"] == "success"
        assert after["cached_tokens"] >= before["prompt_tokens"]
        assert after["cache_miss"] is None
