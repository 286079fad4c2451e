TINY = {"chunk": 4, "execute": 2, "patch": 2, "width": 8, "heads": 2, "feedforward": 8, "layers": 1}
TINY |= {"sampling_steps": 2, "warmup": 2}
ONLINE = False
