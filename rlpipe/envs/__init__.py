"""Making environments, and evaluating policies in them."""
