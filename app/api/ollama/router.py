"""What every router of this dialect shares."""

from fastapi import APIRouter
from typing_extensions import TypedDict

from app.api.routing import json_router


class OllamaError(TypedDict):
    """The body of an error response."""

    error: str


def ollama_router() -> APIRouter:
    errors = {
        "4XX": {"model": OllamaError, "description": "The request was refused."},
        "5XX": {"model": OllamaError, "description": "The model or the server failed."},
    }
    return json_router(prefix="/api", tags=["Ollama"], responses=errors)
