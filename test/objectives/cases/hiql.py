ONLINE = False
RESET_INFOS = {"goal": [0.0, 1.0]}
