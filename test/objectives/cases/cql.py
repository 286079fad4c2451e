TINY = {"actor_hidden": [16], "action_samples": 2}
