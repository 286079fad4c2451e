"""What runs between updates: logging, evaluation, validation and checkpoints."""
