# What differs from the defaults: by algorithm, then by task. Both are shell patterns, and later entries win.
# The values for D4RL's tasks are CORL's (github.com/corl-team/CORL).
act:
  "*":
    train: {steps: 80000, batch_size: 8}

act_small:
  "*":
    data: {image_size: 96}
    train: {steps: 20000, batch_size: 32, schedule: cosine, warmup: 200}
    eval: {every: 2000}
    log: {every: 250}
    checkpoint: {every: 2000}

diffusion:
  "*":
    train: {steps: 200000, batch_size: 64}

diffusion_small:
  "*":
    data: {image_size: 96}
    train: {steps: 20000, batch_size: 128}
    eval: {every: 2000}
    log: {every: 250}
    checkpoint: {every: 2000}

"*":
  walker2d-demo:
    train: {steps: 20000}
    eval: {every: 2000}
    log: {every: 250}

iql:
  walker2d-demo:  # for a short run: small networks, a quick actor, and advantages that leave most rows some weight
    algo: {hidden: [128, 128], actor_lr: 1.0e-3, return_span: 300.0}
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
