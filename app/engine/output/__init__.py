"""From tokens to a reply: text, stop strings, thinking budgets and usage."""
