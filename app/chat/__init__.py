"""Turns a conversation into a prompt and a grammar, and a model's text back into a reply.

Start at `chat_model.py`. Nothing here talks to a worker.
"""
