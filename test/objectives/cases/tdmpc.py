TINY = {"width": 16, "target_every": 2, "channels": 4, "critics": 2, "iterations": 2, "samples": 16, "elites": 4}
WHEN_COMPILED = ("algo.horizon=2",)
