_target_: rlpipe.objectives.discrete_iql.DiscreteIQL
hidden: [128, 128]
actor_lr: 1.0e-3
critic_lr: 1.0e-3
value_lr: 1.0e-3
discount: 0.99
tau: 0.05
expectile: 0.7
beta: 10.0  # the inverse temperature of the advantage weights
max_weight: 100.0
exploration_epsilon: 0.05  # online
