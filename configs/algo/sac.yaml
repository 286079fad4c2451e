_target_: rlpipe.objectives.sac.SAC
hidden: [256, 256]
layer_norm: false  # in the critics; it keeps their values in check beside offline data
actor_lr: 3.0e-4
critic_lr: 1.0e-3
temperature_lr: 1.0e-3
temperature: 1.0  # at the start
discount: 0.99
tau: 0.005
