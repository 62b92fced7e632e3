"""The page's routers. Those under `/page` need a key, and change whenever the page does."""

from app.api.web import files, markdown, status, stored

ROUTERS = (files.router, markdown.router, status.router, stored.router)
