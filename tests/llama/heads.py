"""The real engine on a model with an MTP head, drafting at every step with the head alone."""

from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import llama_cpp
from msgspec.structs import replace

from app.core.loading import LoadOptions
from app.engine.speculation import speculator
from app.engine.speculation.mtp import MtpDrafter
from app.llama import library
from app.llama.head_runner import RunnerWithHead, head_of
from app.llama.loaded_model import LoadedModel
from app.llama.runner import LlamaRunner
from tests.engine.rig import Rig

# With an exact cache, a batch's shape changes the logits too little to change a token.
OPTIONS = LoadOptions(
    max_sequences=8, cache_type_k="f32", cache_type_v="f32", flash_attention=False
)


def _recording(head):
    """Gives it `drafts`, each with the position of the token before it, and `batch_sizes`."""
    head.drafts, head.batch_sizes, draft = [], set(), head.draft

    def record(entries, count):
        drafts = draft(entries, count)
        head.drafts += [(e.position, list(d)) for e, d in zip(entries, drafts, strict=True)]
        head.batch_sizes.add(len(entries))
        return drafts

    head.draft = record
    return head


@contextmanager
def plain_rig(path, **options):
    library.start(options.get("rpc_servers", ()))
    model = LoadedModel(str(path), replace(OPTIONS, **options))
    try:
        yield Rig(LlamaRunner(model), model.vocabulary)
    finally:
        model.close()


@contextmanager
def head_rig(path, *, side_file=None, drafters=(MtpDrafter.create,), as_gpu=False, **options):
    """Gives the rig and its head. `as_gpu` overlaps passes, holds deltas and pads drafts."""
    library.start(options.get("rpc_servers", ()))
    beside = Path(path).with_name(f"mtp-{Path(path).name}")
    side_file = side_file or (beside if beside.exists() else None)
    chosen = replace(OPTIONS, head="side_file" if side_file else "model_file", **options)
    model = LoadedModel(str(path), chosen)
    own = chosen.for_head()
    loaded = LoadedModel(str(side_file), own, None, model) if side_file else model.sibling(own)
    head = _recording(head_of(loaded))
    loop = {"overlap": True, "hold": 3, "stable_shapes": True} if as_gpu else {}
    with patch.object(speculator, "DRAFTERS", drafters):
        rig = Rig(RunnerWithHead(model, head), model.vocabulary, drafts=True, head=head, **loop)
    try:
        yield rig, head
    finally:
        if side_file:
            loaded.close()
        else:
            llama_cpp.llama_free(loaded.context)
        model.close()
