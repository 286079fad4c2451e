TINY = {"widths": [16], "step_size": 8, "condition_hidden": [16], "sampling_steps": 3, "warmup": 2}
TINY |= {"blocks": [1], "pretrained": None}
