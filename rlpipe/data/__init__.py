"""From a source to validated episodes. Only `statistics` imports PyTorch."""
