# What differs from the defaults: by algorithm, then by task. Both are shell patterns, and later entries win.
# The algorithms' values are CORL's (github.com/corl-team/CORL).
"*":
  walker2d-demo:
    train: {steps: 30000}
    eval: {every: 3000}
    log: {every: 250}

iql:
  antmaze-*:
    algo: {expectile: 0.9, beta: 10.0, reward_shift: -1.0}
  hopper-medium-v?:
    algo: {deterministic: true, return_span: 1000.0, tau: 0.001}
  hopper-medium-replay-v?:
    algo: {deterministic: true, return_span: 1000.0}
  hopper-medium-expert-v?:
    algo: {expectile: 0.5, beta: 6.0}

td3_bc:
  antmaze-*:
    algo: {reward_shift: -1.0}
