_target_: rlpipe.objectives.discrete_cql.DiscreteCQL
hidden: [256, 256]
lr: 3.0e-4
discount: 0.99
tau: 0.005
alpha: 1.0  # the weight of the gap
exploration_epsilon: 0.05  # online
