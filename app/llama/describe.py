"""What the front is told about a loaded model."""

from collections.abc import Sequence

import llama_cpp

from app.core.devices import HOST, merge_memory
from app.core.loading import LoadSpec, ModelInfo
from app.llama import handles, library, memory
from app.llama.dry_run import expert_cache
from app.llama.head import hidden_state_memory
from app.llama.loaded_model import LoadedModel
from app.llama.on_demand import on_demand_credit
from app.llama.projector_size import projector_memory


def describe(
    spec: LoadSpec,
    models: list[LoadedModel],
    lanes: Sequence[LoadedModel] = (),
    head: LoadedModel | None = None,
) -> ModelInfo:
    """`models` holds the served model, then its draft model if it has one."""
    model, options = models[0], spec.options
    handle = model.handle
    uses = [use for each in models for use in memory.breakdown(each.context, each.options)]
    uses += memory.adapter_memory([adapter.path for adapter in spec.adapters], uses)
    for lane in lanes:
        uses += memory.without_weights(memory.breakdown(lane.context, lane.options))
    if head:
        added = memory.breakdown(head.context, head.options)
        uses += added if options.head == "side_file" else memory.without_weights(added)
        uses.append(hidden_state_memory(handle, options))
    if spec.files.projector:
        uses += projector_memory(spec.files.projector, options)
    if options.moe_cache_size:
        uses += expert_cache(model.path, options, memory.breakdown(model.context, options))
    uses += on_demand_credit(model.path, model.architecture, options)
    layers = handles.block_count(handle) + 1
    offloaded = layers if options.gpu_layers < 0 else min(layers, options.gpu_layers)
    devices = options.devices if options.devices and offloaded else (HOST,)
    return ModelInfo(
        task=options.task,
        architecture=model.architecture,
        parameters=llama_cpp.llama_model_n_params(handle),
        quantization=library.quantization(handle),
        context=model.max_tokens,
        cache_tokens=model.capacity.cells,
        embedding_size=llama_cpp.llama_model_n_embd_out(handle),
        vocabulary=model.vocabulary.info(),
        chat_template=model.template(),
        tool_template=model.template("tool_use"),
        vision=spec.files.projector is not None,
        layers=layers,
        gpu_layers=offloaded if options.devices else 0,
        backend=library.backend_of(devices[0]),
        devices=devices,
        memory=merge_memory(uses),
    )
