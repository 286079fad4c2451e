_target_: rlpipe.objectives.hiql.HIQL
hidden: [512, 512, 512]
lr: 3.0e-4
discount: 0.99
tau: 0.005
expectile: 0.7
beta: 3.0  # the inverse temperature of the advantage weights, at both levels
subgoal_steps: 25
goal_size: 10  # the values that represent a subgoal
current_goals: 0.2  # the share of the value's goals that are the row's own observation
random_goals: 0.3  # the share that are any row's. The others lie later in the episode
actor_random_goals: 0.0  # the same for the actor's goals
