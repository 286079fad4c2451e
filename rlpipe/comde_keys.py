"""The infos in which ComDe's reader, objective, policy and simulator describe skills."""

SKILL = ("info", "skills_idxs")
SKILL_DONE = ("info", "skills_done")
SKILL_START = ("info", "first_observation")
PARAMETER = ("info", "parameter")
PARAMETERS = ("info", "parameters")
SOURCE_SKILLS = ("info", "source_skills")
TARGET_SKILLS = ("info", "target_skills")
REQUIREMENT = ("info", "sequential_requirement")
NON_FUNCTIONALITY = ("info", "non_functionality")

# Rows hold these phrases by their place here, and lists of skills padded with -1. Checkpoints rely on all three.
REQUIREMENTS = ("sequential", "reverse", "replace")
NON_FUNCTIONALITIES = ("wind", "speed", "weight")
LONGEST_TASK = 16
