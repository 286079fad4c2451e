"""From settings to a finished run folder. With the commands, the only code that sees Hydra."""
