"""From a source to validated episodes. Nothing here imports PyTorch."""
