_target_: rlpipe.objectives.fql.FQL
hidden: [512, 512, 512, 512]
alpha: 10.0  # the weight of imitation. It is the one to tune, and it follows the rewards' scale
chunk: 1  # the actions that are planned, run and valued together
flow_steps: 10
lr: 3.0e-4
discount: 0.99
tau: 0.005
aggregate: mean  # of the two target critics; or min
normalize_q: false  # divide Q by its mean size in the actor's loss, so that alpha does not follow the rewards' scale
reward_shift: 0.0
