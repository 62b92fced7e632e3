"""From logits to tokens: bias, penalties, grammar masks, samplers and log-probabilities."""
