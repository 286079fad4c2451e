_target_: rlpipe.objectives.tdmpc.TDMPC
latent_size: 50
width: 512
channels: 32
critics: 5
horizon: 5
discount: 0.9
expectile: 0.9
beta: 3.0  # the inverse temperature of the advantage weights
lr: 3.0e-4
tau: 0.01
target_every: 2
max_shift: 4  # pixels, by which training frames move at random
plan: true  # false lets the model's own policy act
iterations: 6
samples: 512
elites: 50
temperature: 0.5
uncertainty: 1.0  # the penalty on the spread of the Q functions
prior: 0.5  # the penalty on a planned action's distance from that of the model's own policy
