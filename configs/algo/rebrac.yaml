_target_: rlpipe.objectives.rebrac.ReBRAC
hidden: [256, 256, 256]
actor_lr: 1.0e-3
critic_lr: 1.0e-3
discount: 0.99
tau: 0.005
actor_beta: 0.01  # the penalty on the distance to the recorded action
critic_beta: 0.01  # the same for the next action, in the target
policy_noise: 0.2
noise_clip: 0.5
policy_delay: 2
normalize: false  # the observations
reward_scale: 1.0
exploration_noise: 0.1  # online
