"""A server calls these pure functions once, but the suite would repeat them for most tests."""

from functools import cache, lru_cache

from fastapi import routing

from app.chat.formats import detection
from app.chat.templates import trial


def remember_reply_schemas():
    """FastAPI builds them anew for each app. Call this before the routes are imported."""
    routing.create_model_field = cache(routing.create_model_field)


def remember_templates():
    trial.Template = lru_cache(256)(trial.Template)
    detection._fit = lru_cache(2**14)(detection._fit)
