"""One request's jobs, on their way to the engine."""

from dataclasses import dataclass, field
from time import perf_counter

from app.core.jobs import Detokenize, Embed, Generate, Job, Rerank, Tokenize
from app.core.prompt import Prompt, Tokens
from app.worker.prompts import count_characters


@dataclass(slots=True, eq=False)
class Submission:
    """Jobs that are accepted or refused together, by their ids. A cancel removes one."""

    tenant: str
    jobs: dict[int, Job]
    arrived: float = field(default_factory=perf_counter)


def size_of(job: Job) -> int:
    """The characters and token ids in all of the job's sequences."""
    match job:
        case Generate():
            return (_prompt_size(job.prompt) + len(job.prediction)) * job.n + len(
                job.sampling.logit_bias
            )
        case Tokenize():
            return _prompt_size(job.prompt)
        case Embed():
            return sum(_prompt_size(x) if isinstance(x, Prompt) else len(x) for x in job.inputs)
        case Rerank():
            return sum(len(job.query) + len(document) for document in job.documents)
        case Detokenize():
            return len(job.ids)


def _prompt_size(prompt: Prompt) -> int:
    ids = sum(len(each.ids) for each in prompt.segments if isinstance(each, Tokens))
    return count_characters(prompt) + ids
