"""What every request passes through on its way to a route.

All of it is plain ASGI: Starlette's BaseHTTPMiddleware would add a task and a queue to each
chunk of a stream, and hide disconnects.
"""
