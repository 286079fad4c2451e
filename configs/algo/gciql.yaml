_target_: rlpipe.objectives.gciql.GCIQL
hidden: [512, 512, 512]
lr: 3.0e-4
discount: 0.99
tau: 0.005
expectile: 0.9
alpha: 0.3  # the weight of imitation in the actor's loss
current_goals: 0.2  # the share of the value's goals that are the row's own observation
random_goals: 0.3  # the share that are any row's. The others lie later in the episode
actor_random_goals: 0.0  # the same for the actor's goals
