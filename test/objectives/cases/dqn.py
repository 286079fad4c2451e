TINY = {"head_hidden": [16], "target_every": 2}
DISCRETE = True
