"""This dialect's routers, in the order that the interactive docs list them."""

from app.api.ollama import embeddings, generation, models, pulls

ROUTERS = (generation.router, embeddings.router, models.router, pulls.router)
