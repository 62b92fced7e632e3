"""Replaces a conversation's attachments with text, or with images that its model can see.

An attachment that cannot be read is refused while it is new. In the history it becomes a note,
because a client resends the history with every turn, and a refusal would end the conversation for
good.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

from app.chat.attachments.files import read_file
from app.chat.attachments.images import ImageLoader
from app.config.settings import Limits
from app.core.caveats import Caveat, Caveats
from app.core.errors import InvalidRequestError
from app.core.prompt import Image
from app.core.requests import (
    Attachment,
    ChatRequest,
    File,
    ImageUrl,
    Message,
    Part,
    Unreadable,
    count_instructions,
    newest_user_index,
)

_NOTE = "[An attachment ({kind}) was left out here, because it cannot be shown to you.]"


def read_files(request: ChatRequest, caveats: Caveats) -> ChatRequest:
    """Decodes files, which needs no model. Only text and images are left afterwards."""
    # Only the opening instructions and the newest user message count as new.
    new = {*range(count_instructions(request.messages)), newest_user_index(request.messages)}

    def read(index: int, attachment: Attachment) -> Part:
        if index not in new:
            attachment = replace(attachment, is_history=True)
        part = read_file(attachment) if isinstance(attachment, File) else attachment
        if not isinstance(part, Unreadable):
            return part
        if not part.is_history:
            raise InvalidRequestError(f"'{part.param}' {part.problem}.", param=part.param)
        return _note(part.kind, caveats)

    return _rewritten(request, read)


async def load_images(
    request: ChatRequest,
    limits: Limits,
    allowed_hosts: Collection[str],
    caveats: Caveats,
    *,
    vision: bool,
) -> tuple[ChatRequest, dict[str, Image]]:
    """Loads images, after `read_files`. Also returns the pixels of those that remain, by URL."""
    wanted = [part for part in request.parts() if isinstance(part, ImageUrl)]
    if not wanted:
        return request, {}
    loader = ImageLoader(limits, allowed_hosts)
    await loader.load_all([image.url for image in wanted if not image.is_history])
    # The newest come first, so that it is the oldest which a limit leaves out.
    history = [image.url for image in reversed(wanted) if image.is_history]
    loaded = [vision and await loader.try_load(url) for url in history]

    def keep_if_loaded(_: int, part: Attachment) -> Part:
        return part if not part.is_history or loaded.pop() else _note("image", caveats)

    return _rewritten(request, keep_if_loaded), loader.images


def with_fewer_images(request: ChatRequest, caveats: Caveats) -> ChatRequest | None:
    """Replaces some older images with notes, for a template that has no place for them.

    Returns None if only new images are left.
    """
    holders = {
        index: message.role
        for index, message in enumerate(request.messages)
        if any(not isinstance(part, str) and part.is_history for part in message.content)
    }
    if not holders:
        return None
    # Users' images are the likeliest to have a place, so they go last.
    losers = {index for index, role in holders.items() if role != "user"} or set(holders)

    def keep_unless_lost(index: int, part: Attachment) -> Part:
        return _note("image", caveats) if index in losers and part.is_history else part

    return _rewritten(request, keep_unless_lost)


def _note(kind: str, caveats: Caveats) -> str:
    caveats.add(Caveat.REPLACED_PARTS, [kind])
    return _NOTE.format(kind=kind)


def _rewritten(request: ChatRequest, rewrite: Callable[[int, Attachment], Part]) -> ChatRequest:
    """`rewrite` is given each attachment in order, with its message's index."""

    def rewritten(index: int, message: Message) -> Message:
        if all(isinstance(part, str) for part in message.content):
            return message
        parts = (p if isinstance(p, str) else rewrite(index, p) for p in message.content)
        return replace(message, content=tuple(parts))

    return replace(request, messages=tuple(rewritten(*at) for at in enumerate(request.messages)))
