_target_: rlpipe.objectives.rlpd.RLPD
hidden: [256, 256]
critics: 10
target_critics: 2  # the target is the lowest of so many, chosen at random
critic_updates: 20  # in each update, each on a batch of its own
lr: 3.0e-4
temperature: 1.0  # at the start
entropy_backup: true
discount: 0.99
tau: 0.005
reward_shift: 0.0
