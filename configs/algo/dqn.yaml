_target_: rlpipe.objectives.dqn.DQN
hidden: [128]  # the layers that all environments share
head_hidden: [128]
dueling: true
double: true
n_step: 3
discount: 0.99
lr: 5.0e-4
target_every: 100
epsilon_start: 1.0
epsilon_end: 0.05
epsilon_steps: 5000  # environment steps, after the warm-up
