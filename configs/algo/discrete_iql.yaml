_target_: rlpipe.objectives.discrete_iql.DiscreteIQL
hidden: [256, 256]
actor_lr: 3.0e-4
critic_lr: 3.0e-4
value_lr: 3.0e-4
weight_decay: 0.0
discount: 0.99
tau: 0.005
expectile: 0.7
beta: 3.0  # the inverse temperature of the weights, for advantages in units of their spread
max_weight: 100.0
exploration_epsilon: 0.05  # online
