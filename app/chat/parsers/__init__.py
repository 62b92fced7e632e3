"""Splits a streaming reply into reasoning, content and tool calls."""
