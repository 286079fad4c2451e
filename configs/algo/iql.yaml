_target_: rlpipe.objectives.iql.IQL
hidden: [256, 256]
actor_lr: 3.0e-4
critic_lr: 3.0e-4
value_lr: 3.0e-4
discount: 0.99
tau: 0.005
expectile: 0.7
beta: 3.0  # the inverse temperature of the advantage weights
max_weight: 100.0
deterministic: false  # squared error in place of a Gaussian's likelihood
actor_dropout: 0.0
return_span: null  # scale rewards so that the best and worst episodes lie this far apart
reward_shift: 0.0
exploration_noise: 0.03  # online, where the actor is deterministic
