"""Renders chats, with one `ChatModel` for each loaded model."""

import asyncio
from collections import defaultdict

from app.chat.images import load_images
from app.chat.model import ChatModel, PreparedChat
from app.config.settings import Settings
from app.core.caveats import Caveat
from app.core.loading import ModelInfo
from app.core.requests import ChatRequest, ImageUrl
from app.service.threads import in_thread
from app.service.visit import Visit


class Chats:
    def __init__(self, settings: Settings) -> None:
        self._limits = settings.limits
        self._image_hosts = settings.server.image_hosts
        self._models: dict[str, tuple[ModelInfo, ChatModel]] = {}
        self._building: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def prepare(self, visit: Visit, request: ChatRequest) -> PreparedChat:
        model = await self.model(visit)
        urls = [
            part.url
            for message in request.messages
            for part in message.content
            if isinstance(part, ImageUrl)
        ]
        images = await load_images(urls, self._limits, self._image_hosts) if urls else {}
        chat = await in_thread(lambda: model.prepare(request, images))
        if chat.grammar:
            visit.caller.caveats.add(Caveat.RELAXED_KEYWORDS, chat.grammar.relaxed)
        return chat

    async def model(self, visit: Visit) -> ChatModel:
        target, info = visit.target, visit.info
        async with self._building[target.id]:
            built_for, model = self._models.get(target.id, (None, None))
            # A reload may have found another file, with another template.
            if model is None or built_for is not info:
                model = await in_thread(lambda: ChatModel(info, target.settings, self._limits))
                self._models[target.id] = info, model
        return model
