"""Making environments, collecting rows from them, and evaluating policies in them."""
