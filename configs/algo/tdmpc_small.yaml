defaults: [tdmpc, _self_]
latent_size: 32
width: 96
channels: 16
critics: 3
horizon: 3
lr: 1.0e-3
iterations: 3
samples: 128
elites: 16
