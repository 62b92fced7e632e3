"""Replaces a conversation's attachments with text, or with images that its model can see.

An attachment that cannot be read is refused while it is new. In the history it becomes a note,
because a client resends the history with every turn, and a refusal would end the conversation for
good.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

from app.chat.attachments.files import read_file
from app.chat.attachments.images import ImageLoader
from app.chat.attachments.pdfs import PdfReader
from app.config.settings import Limits
from app.core.caller import Caveat, Caveats
from app.core.errors import InvalidRequestError
from app.core.prompt import Image
from app.core.requests import (
    Attachment,
    ChatRequest,
    File,
    ImageUrl,
    Message,
    Part,
    Pdf,
    Unreadable,
    count_instructions,
    newest_user_index,
)

_NOTE = "[An attachment ({kind}) was left out here, because it cannot be shown to you.]"


def read_files(request: ChatRequest, caveats: Caveats) -> ChatRequest:
    """Decodes files, which needs no model. Only text, images and PDFs are left afterwards."""
    # Only the opening instructions and the newest user message count as new.
    new = {*range(count_instructions(request.messages)), newest_user_index(request.messages)}

    def read(index: int, attachment: Attachment) -> Part:
        # LiteLLM and others send a PDF as they would an image.
        if isinstance(attachment, ImageUrl) and attachment.url.startswith("data:application/pdf"):
            attachment = File(attachment.url, "", "messages", is_history=attachment.is_history)
        if index not in new:
            attachment = replace(attachment, is_history=True)
        part = read_file(attachment) if isinstance(attachment, File) else attachment
        return _readable(part, caveats)

    return _rewritten(request, read)


async def read_pdfs(
    request: ChatRequest, limits: Limits, caveats: Caveats, *, vision: bool
) -> ChatRequest:
    """Replaces PDFs with text and images, after `read_files`."""
    # The newest come first, so that it is the oldest which the limit on time leaves out.
    pdfs = [part for part in request.parts() if isinstance(part, Pdf)][::-1]
    if not pdfs:
        return request
    reader = PdfReader(limits.images if vision else 0)
    pages: dict[int, list[Part]] = {}
    characters = 0
    for pdf in sorted(pdfs, key=lambda each: each.is_history):
        # A small file can hold much text, and a request can repeat it.
        read = await reader.read(pdf) if characters <= limits.body_size else _past_limit(pdf)
        parts = [_readable(part, caveats) for part in (read if isinstance(read, list) else [read])]
        characters += sum(len(p.url if isinstance(p, ImageUrl) else str(p)) for p in parts)
        pages[id(pdf)] = parts
    return _rewritten(request, lambda _, part: pages.get(id(part), part))


def _past_limit(pdf: Pdf) -> Unreadable:
    problem = "is one PDF too many: once read, they exceed limits.body_size. Send fewer"
    return Unreadable("pdf", pdf.param, problem, is_history=pdf.is_history)


async def load_images(
    request: ChatRequest,
    limits: Limits,
    allowed_hosts: Collection[str],
    caveats: Caveats,
    *,
    vision: bool,
) -> tuple[ChatRequest, dict[str, Image]]:
    """Loads images, after `read_pdfs`. Also returns the pixels of those that remain, by URL."""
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


def _readable(part: Part, caveats: Caveats) -> Part:
    if not isinstance(part, Unreadable):
        return part
    if not part.is_history:
        raise InvalidRequestError(f"'{part.param}' {part.problem}.", param=part.param)
    return _note(part.kind, caveats)


def _note(kind: str, caveats: Caveats) -> str:
    caveats.add(Caveat.REPLACED_PARTS, [kind])
    return _NOTE.format(kind=kind)


def _rewritten(
    request: ChatRequest, rewrite: Callable[[int, Attachment], Part | list[Part]]
) -> ChatRequest:
    """`rewrite` is given each attachment in order, with its message's index."""

    def rewritten(index: int, message: Message) -> Message:
        if all(isinstance(part, str) for part in message.content):
            return message
        results = (p if isinstance(p, str) else rewrite(index, p) for p in message.content)
        groups = [each if isinstance(each, list) else [each] for each in results]
        sources = zip(message.part_sources, groups, strict=False)
        return replace(
            message,
            content=tuple(part for group in groups for part in group),
            part_sources=tuple(source for source, group in sources for _ in group),
        )

    return replace(request, messages=tuple(rewritten(*at) for at in enumerate(request.messages)))
