"""Loads a model and builds the engine round it."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from app.core.errors import InvalidRequestError, ModelLoadError
from app.core.loading import LoadSpec
from app.core.sampling import Sampling, Stopping
from app.engine.encoder import EncoderEngine
from app.engine.generator import Generator
from app.engine.kv.cache import KVCache
from app.engine.kv.checkpoints import checkpoint_budget
from app.engine.pacing import Pacing
from app.engine.request import RequestBuilder
from app.engine.sampling.batch import BatchSampler
from app.engine.sampling.sampler import LogitBias, Sampler, SamplerChain
from app.engine.scheduling.scheduler import Scheduler
from app.engine.scheduling.shares import AdapterRotation, ChunkSizer
from app.engine.speculation.drafter import DraftResources
from app.engine.speculation.speculator import Speculator
from app.llama import library
from app.llama.attention import idle_cells_cost_time
from app.llama.describe import describe
from app.llama.encoder import LlamaEncoder
from app.llama.head_runner import RunnerWithHead, head_of
from app.llama.lanes import LANES, lane_options, shares
from app.llama.loaded_model import LoadedModel
from app.llama.runner import LlamaRunner
from app.llama.samplers import LlamaSamplers
from app.pool.hardware.host import host_memory
from app.worker.fingerprint import state_key
from app.worker.preprocessor import Preprocessor
from app.worker.prompts import PromptTokenizer
from app.worker.spill import DiskStore
from app.worker.warm_up import WarmUp

# Seconds that a prompt chunk may add between two tokens of a stream.
_CPU_PREFILL_BUDGET = 1.0
_GPU_PREFILL_BUDGET = 0.15
_CPU_PASS_TOKENS = 192
_GPU_PASS_TOKENS = 2048
# Vocabularies of one family differ in how far they are padded.
_DRAFT_VOCABULARY_SLACK = 512
_USUAL_SAMPLING = Sampling(temperature=0.7, top_k=40, top_p=0.95)


class Worker:
    """Everything that a worker process holds for its model: weights, engine and spill store."""

    def __init__(
        self, spec: LoadSpec, progress: Callable[[float], None], warming_up: Callable[[], None]
    ) -> None:
        options = spec.options
        library.start(options.rpc_servers, options.numa)
        self._spec = spec
        self._model = model = LoadedModel(spec.files.model, options, progress)
        self._models = [model]
        self._head = self._load_head() if options.head else None
        self._lanes: list[LoadedModel] = []
        self._store: DiskStore | None = None
        self._speculator: Speculator | None = None
        self._on_gpu = bool(options.devices) and options.gpu_layers != 0
        # A GPU with no layers still computes prompts, unless `offload_ops` is off.
        self._warm_up = WarmUp(
            bool(options.devices), model.vocabulary.size, model.max_tokens, warming_up
        )
        projector = (
            self._warm_up.projector(spec.files.projector, model) if spec.files.projector else None
        )
        self._tokenizer = PromptTokenizer(
            model.vocabulary,
            model.max_tokens,
            closes=options.task != "generate",
            projector=projector,
            pair_template=model.template("rerank"),
        )
        self.engine = self._generator() if options.task == "generate" else self._encoder_engine()
        self.info = describe(spec, self._models, self._lanes, self._head)

    def preprocessor(self, wake: Callable[[], None]) -> Preprocessor:
        model = self._model
        samplers = LlamaSamplers(model.vocabulary, model.max_tokens)
        adapters = {adapter.name for adapter in self._spec.adapters}
        builder = RequestBuilder(
            model.vocabulary, samplers, model.max_tokens, adapters, self._speculator
        )
        return Preprocessor(model.options.task, self._tokenizer, builder, wake)

    def limit_threads(self, most: int | None) -> None:
        for model in filter(None, [*self._models, self._head]):
            model.limit_threads(most)
        if self._lanes and isinstance(self.engine, EncoderEngine):
            threads = most or self._spec.options.batch_threads
            self.engine.uses_lanes = threads >= LANES
            for lane, share in zip(self._lanes, shares(threads), strict=True):
                lane.limit_threads(max(1, share))

    def shut_down(self) -> None:
        if self._store and isinstance(self.engine, Generator):
            self._store.may_drop = False
            self.engine.spill()
            self._store.close()

    def _load_head(self) -> LoadedModel:
        files, options = self._spec.files, self._spec.options
        if options.head == "model_file":
            return self._model.sibling(options.for_head())
        assert files.head
        return LoadedModel(files.head, options.for_head(), drafts_for=self._model)

    def _encoder_engine(self) -> EncoderEngine:
        spec, model = self._spec, self._model
        encoder = LlamaEncoder(model, spec.adapters)
        self._lanes += map(model.sibling, lane_options(model.context, spec.options, spec.adapters))
        pass_tokens = _GPU_PASS_TOKENS if self._on_gpu else _CPU_PASS_TOKENS
        self._warm_up.encoder(encoder, min(model.capacity.batch_tokens, pass_tokens))
        return EncoderEngine(encoder, pass_tokens, [encoder.on(lane) for lane in self._lanes])

    def _generator(self) -> Generator:
        spec, model, engine = self._spec, self._model, self._spec.engine
        head = head_of(self._head) if self._head else None
        adapters = spec.adapters
        runner = RunnerWithHead(model, head, adapters) if head else LlamaRunner(model, adapters)
        # Building this holds the GIL for up to a second, which would later stop every stream.
        with suppress(InvalidRequestError):
            model.vocabulary.grammar_tokenizer()
        memory = model.capacity.memory
        if spec.spill and spec.spill.max_bytes:
            key = state_key(
                spec, library.version(), is_extended=model.is_extended, has_window=model.window > 0
            )
            self._store = DiskStore(spec.spill, key, rewinds=memory == "attention")
        max_idle = engine.max_idle_prefixes
        limits_cells = max_idle is None and idle_cells_cost_time(model.context, spec.options)
        budget = engine.prefill_budget
        if budget is None:
            budget = _GPU_PREFILL_BUDGET if self._on_gpu else _CPU_PREFILL_BUDGET
        if engine.speculation:
            self._speculator = Speculator(
                dataclasses.replace(self._draft_resources(), head=head),
                rewinds=memory != "recurrent",
                stable_shapes=self._on_gpu,
                snapshots=model.capacity.snapshots,
            )
        self._warm_up.decoder(runner, spec.options.micro_batch_size)
        scheduler = Scheduler(
            KVCache(
                runner,
                max_idle,
                self._store,
                limits_idle_cells=limits_cells,
                checkpoint_bytes=checkpoint_budget(engine.checkpoint_memory, _free_host_bytes()),
                free_host_bytes=_free_host_bytes if engine.checkpoint_memory is None else None,
                earlier_prompts=spec.earlier_prompts,
            ),
            ChunkSizer(budget, self._warm_up.fixed_cost(runner)),
            AdapterRotation(engine.adapter_slice, monotonic),
            self._speculator,
        )
        return Generator(runner, scheduler, self._batch_sampler(runner), Pacing())

    def _batch_sampler(self, runner: LlamaRunner) -> BatchSampler:
        """With the device's shortlists if they are asked for, or are timed to be faster."""
        vocabulary, options = self._model.vocabulary, self._spec.options
        on_host = BatchSampler(options.batch_threads)
        if not runner.shortlister:
            return on_host
        on_device = BatchSampler(options.batch_threads, runner.shortlister)
        chain = SamplerChain(_USUAL_SAMPLING, 0, [], vocabulary, LlamaSamplers(vocabulary, 0))
        usual = Sampler(chain, LogitBias(_USUAL_SAMPLING, Stopping(), vocabulary), None)
        choices = [on_device] if options.device_sampling else [on_host, on_device]
        return min(choices, key=lambda each: self._warm_up.sampled_step(runner, each, usual))

    def _draft_resources(self) -> DraftResources:
        path = self._spec.draft_model
        if not path:
            return DraftResources(self._model.vocabulary)
        draft = LoadedModel(path, self._spec.options.for_draft())
        self._models.append(draft)
        ours, theirs = self._model.vocabulary, draft.vocabulary
        common = min(ours.size, theirs.size)
        sample = range(0, common - _DRAFT_VOCABULARY_SLACK * (ours.size != theirs.size), 7)
        if abs(ours.size - theirs.size) > _DRAFT_VOCABULARY_SLACK or any(
            ours.piece(token) != theirs.piece(token) for token in sample
        ):
            raise ModelLoadError(
                f"The draft model {path} has another vocabulary. Use one of the same family."
            )
        if not draft.memory or draft.capacity.memory == "recurrent":
            raise ModelLoadError(
                f"The draft model {path} cannot take back a wrong guess. Use an attention model."
            )
        runner = LlamaRunner(draft)
        warm_up = dataclasses.replace(self._warm_up, vocabulary_size=common)
        warm_up.decoder(runner, draft.options.micro_batch_size)
        return DraftResources(ours, runner, common)


def _free_host_bytes() -> int:
    return host_memory().free
