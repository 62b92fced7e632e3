"""Pure text: templates, tool and reasoning parsers, constraints."""
