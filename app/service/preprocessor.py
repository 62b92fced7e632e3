"""Turns a chat request into a prompt and a grammar, without blocking the event loop."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from app.chat.attachments.resolve import load_images, read_files, read_pdfs, with_fewer_images
from app.chat.chat_model import ChatModel, PreparedChat, UnplacedImageError
from app.config.model import ModelSettings
from app.config.settings import Settings
from app.core.caller import Caller, Caveat, Caveats
from app.core.errors import InvalidRequestError, ModelLoadError
from app.core.fairness import in_thread
from app.core.loading import ModelInfo
from app.core.prompt import Image
from app.core.requests import ChatRequest
from app.pool.defaults import template_problem
from app.service.jobs import with_chat_defaults, with_opening
from app.service.leased_model import LeasedModel
from app.service.limits import check_chat
from app.service.truncation import render_to_fit


class ChatPreprocessor:
    """Validates and renders chats. It keeps one compiled `ChatModel` for each loaded model."""

    def __init__(self, settings: Settings) -> None:
        self._limits = settings.limits
        self._image_hosts = settings.server.image_hosts
        self._models: dict[str, tuple[ModelInfo, ModelSettings, ChatModel]] = {}
        self._building: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def validate(self, request: ChatRequest, caller: Caller) -> ChatRequest:
        """Does the work that needs no model, so that a request refused here loads none."""
        check_chat(request, self._limits)
        caller.caveats.add(Caveat.SKIPPED_HISTORY, request.skipped_history)
        if not _has_attachments(request):
            return request
        return await in_thread(lambda: read_files(request, caller.caveats))

    async def prepare(self, leased: LeasedModel, request: ChatRequest) -> PreparedChat:
        """Loads attachments and renders. `request` must come from `validate`, or hold only text."""
        defaults, settings = leased.info.defaults, leased.target.settings
        if not leased.info.chat_template and (problem := template_problem(settings, defaults)):
            raise InvalidRequestError(problem, param="model")
        request = with_opening(request, defaults)
        request = with_chat_defaults(request, settings.defaults)
        model, caveats = await self.model(leased), leased.caller.caveats
        images: Mapping[str, Image] = {}
        if _has_attachments(request):
            request = await read_pdfs(request, self._limits, caveats, vision=leased.info.vision)
            request, images = await load_images(
                request, self._limits, self._image_hosts, caveats, vision=leased.info.vision
            )

        async def render(request: ChatRequest) -> PreparedChat:
            return await in_thread(lambda: _render(model, request, images, caveats))

        chat = await (
            render_to_fit(leased, request, render) if request.truncate else render(request)
        )
        if chat.grammar:
            caveats.add(Caveat.RELAXED_KEYWORDS, chat.grammar.relaxed)
            for tool, reason in chat.grammar.unenforced:
                caveats.add(Caveat.UNENFORCED_GRAMMARS, [tool], reason)
        return chat

    async def completion_end_ids(self, leased: LeasedModel) -> frozenset[int]:
        """A raw prompt may be a chat that the caller has rendered, with tools or without."""
        info, settings = leased.info, leased.target.settings
        if info.chat_template or settings.chat_template or settings.chat_template_file:
            # A broken template must fail only chats.
            with suppress(ModelLoadError):
                return (await self.model(leased)).tool_end_ids.union(info.defaults.end_ids)
        return frozenset(info.defaults.end_ids)

    async def model(self, leased: LeasedModel) -> ChatModel:
        target, info = leased.target, leased.info
        async with self._building[target.id]:
            built_for, settings, model = self._models.get(target.id, (None, None, None))
            # A reload may have found another file, with another template.
            if model is None or built_for is not info or settings is not target.settings:
                model = await in_thread(lambda: ChatModel(info, target.settings, self._limits))
                self._models[target.id] = info, target.settings, model
        return model


def _has_attachments(request: ChatRequest) -> bool:
    return not all(isinstance(part, str) for part in request.parts())


def _render(
    model: ChatModel, request: ChatRequest, images: Mapping[str, Image], caveats: Caveats
) -> PreparedChat:
    try:
        return model.prepare(request, images)
    except UnplacedImageError:
        if fewer := with_fewer_images(request, caveats):
            return _render(model, fewer, images, caveats)
        raise
