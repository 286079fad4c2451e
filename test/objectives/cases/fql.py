TINY = {"chunk": 2, "flow_steps": 2}
