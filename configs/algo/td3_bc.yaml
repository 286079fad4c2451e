_target_: rlpipe.objectives.td3_bc.TD3BC
hidden: [256, 256]
actor_lr: 3.0e-4
critic_lr: 3.0e-4
discount: 0.99
tau: 0.005
alpha: 2.5  # the weight of Q against imitation
policy_noise: 0.2
noise_clip: 0.5
policy_delay: 2
return_span: null  # scale rewards so that the best and worst episodes lie this far apart
reward_shift: 0.0
exploration_noise: 0.1  # online
