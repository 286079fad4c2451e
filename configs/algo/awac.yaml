_target_: rlpipe.objectives.awac.AWAC
hidden: [256, 256, 256]
actor_lr: 3.0e-4
critic_lr: 3.0e-4
discount: 0.99
tau: 0.005
temperature: 0.3333  # of the advantage weights; the paper's lambda
max_weight: 100.0
return_span: null  # scale rewards so that the best and worst episodes lie this far apart
reward_shift: 0.0
