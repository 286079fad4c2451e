_target_: rlpipe.objectives.cql.CQL
actor_hidden: [256, 256, 256]
hidden: [256, 256, 256]  # the critics'
actor_lr: 3.0e-5  # also the temperature's
critic_lr: 3.0e-4
temperature: 1.0  # at the start
discount: 0.99
tau: 0.005
alpha: 10.0  # the weight of the gap
action_samples: 10  # of each kind: the policy's now, the policy's next, and uniform
backup_samples: 1  # the target takes the best of so many next actions
target_gap: null  # learn a multiplier on alpha that holds the gap here
gap_floor: null
normalize: true  # the observations
return_span: null  # scale rewards so that the best and worst episodes lie this far apart
reward_scale: 1.0
reward_shift: 0.0
