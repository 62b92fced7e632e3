"""Grammars that hold a reply to a schema, a pattern or a tool format."""
