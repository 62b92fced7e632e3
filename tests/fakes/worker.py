"""A worker that speaks the real protocol and follows a script instead of running a model.

Its model "file" is a `Script` as JSON. A token is one byte of a prompt, or one piece of a reply.
"""

import os
import resource
import select
import socket
import struct
import sys
import time
import zlib
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct, field

from app.core import events as ev
from app.core import jobs
from app.core.children import die_with_parent
from app.core.errors import ContextOverflowError
from app.core.framing import FrameDecoder, encode
from app.core.loading import MemoryUse, ModelInfo, Task, VocabularyInfo
from app.core.prompt import Text, Tokens

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = VocabularyInfo(
    size=288,
    eos="<|im_end|>",
    control_tokens={"<|endoftext|>": 256, "<|im_start|>": 257, "<|im_end|>": 258},
    marker_tokens={"<think>": 259, "</think>": 260, "<tool_call>": 261, "</tool_call>": 262},
    end_tokens=("<|im_end|>", "<|endoftext|>"),
)


class Reply(Struct, kw_only=True):
    # The first reply whose `when` is in the prompt is given.
    when: str = ""
    pieces: Sequence[str] = ("Hello", " there", ".")
    # Repeat the pieces until `max_tokens` or a cancel. Only such a reply can be paused.
    endless: bool = False
    # After the pieces: "end", "crash" (abort), "hang", "fail" (this job only) or "wait" (keep
    # running, with no more tokens, until cancelled or until the file `Script.gate` exists).
    then: str = "end"
    # Passes of (tokens, seconds) before the reply. Each waits for `Script.gate`, and takes it away.
    passes: Sequence[tuple[int, float]] = ()
    # The index of a piece that waits for the gate in the same way.
    gated_piece: int | None = None


class Script(Struct, kw_only=True):
    replies: list[Reply] = field(default_factory=lambda: [Reply()])
    task: Task = "generate"
    context: int = 4096
    chat_template: str | None = CHATML
    vocabulary: VocabularyInfo = VOCABULARY
    vision: bool = False
    embedding_size: int = 8
    memory: dict[str, int] = field(default_factory=lambda: {"CPU": 1000})
    step_seconds: float = 0.0
    cached_tokens: int = 0
    gate: str | None = None
    # "ok", "fail", "crash", "crash_warming_up", "hang", "gate" (wait for that file), or
    # "out_of_memory" unless the context was shrunk.
    load: str = "ok"


# A GGUF's header with one tensor of one float, for the places where only a GGUF is taken.
GGUF_HEADER = struct.pack("<4sIQQQ1sIQIQ7x", b"GGUF", 3, 1, 0, 1, b"w", 1, 1, 0, 0)


def read_script(path):
    return msgspec.json.decode(Path(path).read_bytes().removeprefix(GGUF_HEADER), type=Script)


def commands_of(script_path):
    """Every command that this script's workers have received."""
    log = Path(f"{script_path}.commands")
    return FrameDecoder(jobs.Command).feed(log.read_bytes()) if log.exists() else []


def jobs_of(script_path):
    return [c.job for c in commands_of(script_path) if isinstance(c, jobs.Submit)]


def _ids(prompt):
    ids = []
    for segment in prompt.segments:
        if isinstance(segment, Text):
            ids += segment.text.encode()
        else:
            ids += segment.ids if isinstance(segment, Tokens) else [-1]
    return ids


def _pieces(ids):
    return [bytes([token % 256]) for token in ids]


def _logprob(piece, alternatives):
    chosen = ev.Candidate(zlib.crc32(piece) % 256, piece, -0.5)
    return ev.TokenLogprob(chosen, [chosen][:alternatives])


def _misbehave(how):
    if how == "crash":
        print("ggml.c:1: GGML_ASSERT(scripted) failed", file=sys.stderr, flush=True)
        os.abort()
    if how == "hang":
        time.sleep(600)


class Worker:
    def __init__(self, connection):
        self.connection = connection
        self.script = Script()
        self.log = None
        # Each running job is a generator that yields one step's events at a time.
        self.running = {}
        self.usage = {}
        self.pausing = set()
        self.long_pass = None
        self.background = set()

    def serve(self):
        decoder = FrameDecoder(jobs.Command)
        while True:
            pause = self.script.step_seconds if self.running else None
            if select.select([self.connection], [], [], pause)[0]:
                data = self.connection.recv(1 << 20)
                if not data:
                    return
                for command in decoder.feed(data):
                    self.obey(command)
            if self.running:
                self.step()

    def send(self, report):
        self.connection.sendall(encode(report))

    def obey(self, command):
        if isinstance(command, jobs.Load):
            self.log = Path(f"{command.spec.files.model}.commands").open("ab", buffering=0)  # noqa: SIM115
        self.log.write(encode(command))
        if isinstance(command, jobs.Load):
            self.load(command.spec)
        elif isinstance(command, jobs.Submit):
            self.usage[command.id] = ev.Usage()
            self.background |= {command.id} if command.job.background else set()
            self.running[command.id] = self.run(command.id, command.job)
        elif isinstance(command, jobs.Cancel) and self.running.pop(command.id, None):
            self.report([ev.Finished(command.id, self.usage.pop(command.id), cancelled=True)])
        elif isinstance(command, jobs.Pause):
            self.pausing.add(command.id)
        elif isinstance(command, jobs.Shutdown):
            sys.exit()

    def gate_is_open(self):
        time.sleep(0.01)
        return bool(self.script.gate) and Path(self.script.gate).exists()

    def load(self, spec):
        script = self.script = read_script(spec.files.model)
        self.send(ev.LoadProgress(0.5))
        if script.load == "crash_warming_up":
            self.send(ev.LoadProgress(1.0, warming_up=True))
            _misbehave("crash")
        _misbehave(script.load)
        while script.load == "gate" and not self.gate_is_open():
            pass
        too_big = script.load == "out_of_memory" and spec.options.context >= script.context
        if too_big or script.load == "fail":
            self.send(ev.LoadFailed("The script says no.", out_of_memory=too_big))
            sys.exit(1)
        info = ModelInfo(
            task=script.task,
            architecture="scripted",
            parameters=1_000_000,
            quantization="F16",
            context=spec.options.context,
            cache_tokens=spec.options.cache_tokens,
            embedding_size=script.embedding_size,
            vocabulary=script.vocabulary,
            chat_template=script.chat_template,
            vision=script.vision,
            layers=3,
            memory=tuple(MemoryUse(name, "weights", n) for name, n in script.memory.items()),
        )
        self.context = info.context
        self.send(ev.Loaded(info))

    def step(self):
        events = []
        for job_id, steps in list(self.running.items()):
            own = next(steps)
            events += own
            if own and isinstance(own[-1], ev.Finished | ev.Failed | ev.Paused):
                del self.running[job_id], self.usage[job_id]
        prefill = sum(e.prompt_tokens for e in events if isinstance(e, ev.Accepted))
        decode = sum(e.tokens for e in events if isinstance(e, ev.Delta))
        step = ev.Step(
            background=any(event.job in self.background for event in events),
            prefill_tokens=prefill,
            prefill_seconds=prefill / 1000,
            decode_tokens=decode,
            decode_seconds=decode / 100,
            sequences=len(self.running),
            overhead_seconds=0.001,
        )
        if self.long_pass:
            step.prefill_tokens, step.prefill_seconds = self.long_pass
            self.long_pass = None
        self.report(events, step)

    def report(self, events, step=None):
        cells = sum(u.prompt_tokens + u.generated_tokens for u in self.usage.values())
        occupancy = ev.Occupancy(
            running=len(self.running),
            background=len(self.background & self.running.keys()),
            active_cells=cells,
            used_cells=cells,
        )
        self.send(ev.Frame(events, occupancy, step))

    def run(self, job_id, job):
        if isinstance(job, jobs.Generate):
            yield from self.generate(job_id, job)
        texts = []
        if isinstance(job, jobs.Embed):
            texts = job.inputs
            size = self.script.embedding_size
            rows = [[len(text), *range(1, size)] for text in texts]
            result = ev.Vectors(job_id, [struct.pack(f"<{size}f", *row) for row in rows])
        elif isinstance(job, jobs.Rerank):
            texts = job.documents
            result = ev.Ranks(job_id, [float(text.count(job.query)) for text in texts])
        elif isinstance(job, jobs.Tokenize):
            ids = _ids(job.prompt)
            result = ev.Tokenized(job_id, ids, _pieces(ids) if job.with_pieces else None)
        else:
            result = ev.Detokenized(job_id, b"".join(_pieces(job.ids)).decode(errors="replace"))
        yield [result, ev.Finished(job_id, ev.Usage(prompt_tokens=sum(map(len, texts))))]

    def generate(self, job_id, job):
        ids = _ids(job.prompt)
        if len(ids) >= self.context:
            error = ContextOverflowError.of(self.context, len(ids), job.prompt.param)
            yield [ev.Failed.of(job_id, error)]
        text = b"".join(_pieces(ids)).decode(errors="replace")
        reply = next(reply for reply in self.script.replies if reply.when in text)
        usage = ev.Usage(prompt_tokens=len(ids), cached_tokens=self.script.cached_tokens)
        self.usage[job_id] = usage
        if reply.passes:
            yield from self.prefill(job_id, job, ids, reply.passes)
        elif not job.progress:
            yield self.accept(job_id, job, ids)

        limit = job.stopping.max_tokens
        count = int(job.progress or 0)
        while count != limit and (reply.endless or count < len(reply.pieces)):
            piece = reply.pieces[count % len(reply.pieces)]
            if count == reply.gated_piece:
                yield from self.pass_gate()
            count += 1
            self.usage[job_id] = msgspec.structs.replace(usage, generated_tokens=count * job.n)
            yield [self.delta(job_id, job, choice, piece) for choice in range(job.n)]
            if reply.endless and job_id in self.pausing:
                so_far = ev.Finished(job_id, self.usage[job_id], cancelled=True)
                yield [ev.Paused(job_id, b"%d" % count, so_far)]

        _misbehave(reply.then)
        if reply.then == "fail":
            yield [ev.Failed(job_id, "worker", "The step failed.")]
        while reply.then == "wait" and not self.gate_is_open():
            yield []
        stop = "no_tokens_requested" if limit == 0 else "token_limit"
        ends = [
            ev.Delta(job_id, choice, [], 0, stop=stop if count == limit else "end_token")
            for choice in range(job.n)
        ]
        timings = ev.Timings(queue=0.001, prefill=len(ids) / 1000, decode=count / 100)
        yield [*ends, ev.Finished(job_id, self.usage[job_id], timings)]

    def pass_gate(self):
        while not self.gate_is_open():
            yield []
        Path(self.script.gate).unlink()

    def prefill(self, job_id, job, ids, passes):
        self.long_pass = 0, 0.0
        yield [*self.accept(job_id, job, ids), ev.Scheduled(job_id, time.perf_counter(), 0.0)]
        for each in passes:
            yield from self.pass_gate()
            self.long_pass = each
            yield [ev.Prefilled(job_id, each[0])]

    def accept(self, job_id, job, ids):
        echo = (ids, _pieces(ids)) if job.echo else ()
        events = [ev.Accepted(job_id, len(ids), *echo)]
        if job.score_from is not None:
            scored = _pieces(ids[max(job.score_from, 1) :])
            events.append(ev.PromptLogprobs(job_id, [_logprob(p, job.logprobs) for p in scored]))
        return events

    def delta(self, job_id, job, choice, piece):
        vocabulary = self.script.vocabulary
        special = piece in vocabulary.control_tokens or piece in vocabulary.marker_tokens
        logprobs = None if job.logprobs is None else [_logprob(piece.encode(), job.logprobs)]
        return ev.Delta(job_id, choice, [ev.Piece(piece, special)], 1, logprobs)


if __name__ == "__main__":
    die_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with socket.socket(fileno=int(sys.argv[1])) as inherited:
        Worker(inherited).serve()
