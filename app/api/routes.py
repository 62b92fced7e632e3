"""Every router, in the order that the interactive docs list them."""

from app.api import admin, classify, health, keys, pulls, request_list, rerank, tokenize
from app.api.anthropic import routes as anthropic
from app.api.batches import routes as batches
from app.api.llamacpp import completion as llama_completion
from app.api.llamacpp import routes as llamacpp
from app.api.ollama import routes as ollama
from app.api.openai import chat, codex, completions, embeddings, models
from app.api.openai.responses import routes as responses
from app.api.web import files, markdown, status

ROUTERS = (
    health.router,
    chat.router,
    completions.router,
    embeddings.router,
    models.router,
    responses.router,
    batches.router,
    anthropic.router,
    *ollama.ROUTERS,
    llama_completion.router,
    llamacpp.router,
    rerank.router,
    classify.router,
    tokenize.router,
    codex.router,
    admin.router,
    keys.router,
    pulls.router,
    request_list.router,
    files.router,
    markdown.router,
    status.router,
)
