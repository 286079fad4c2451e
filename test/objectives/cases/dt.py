TINY = {"width": 16, "heads": 2, "feedforward": 16, "warmup": 2, "context": 4, "layers": 1, "longest_episode": 16}
ONLINE = False  # no environment gives returns-to-go
