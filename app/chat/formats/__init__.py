"""How models write tool calls and reasoning. Templates, grammars and parsers follow these."""
