import numpy as np

TINY = {"heads": 2, "modules": ["low_policy", "termination", "seq2seq"], "planner_width": 8}
ONLINE = False  # no environment labels its steps with skills
SAME_NOISE = ("algo.dropout=0",)  # the masks of nn.Dropout depend on the compiler and on the rank
WHEN_COMPILED = ("algo.planner_lr=1e-5",)
RESET_INFOS = {"target_skills": [0], "non_functionality": 0, "parameters": [0.0]}
RESET_INFOS |= {"source_skills": [0], "sequential_requirement": [0, -1, -1]}


def add_columns(data):
    """Make each episode of 20 steps one skill."""
    constants = RESET_INFOS | {"skills_idxs": 0, "parameter": 0}
    infos = {name: np.array([value] * len(data["timeouts"])) for name, value in constants.items()}
    infos |= {"skills_done": data["timeouts"], "first_observation": data["observations"][::20].repeat(20, 0)}
    return data | {f"infos/{name}": info for name, info in infos.items()}
