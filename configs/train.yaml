# Every setting of a run. docs/configuration.md explains them.
defaults:
  - _self_
  - algo: iql
  - task: walker2d-demo
  - optional preset: ${algo}/${task}
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
device: auto  # auto, cpu, cuda or cuda:N
amp: false  # false, true, bf16 or fp16
compile: auto  # auto, true or false

out: null  # the run folder; a new one under runs/ by default
resume: null  # a run folder to continue
init: null  # a run folder whose weights and normaliser start this run

data:
  path: null  # a file, a folder or a hub id to use in place of the task's own data
  time_limit: null  # where to cut episodes in data with neither timeouts nor successors
  cameras: null  # those to use; all by default, and [] for none
  image_size: null  # [height, width], or a limit on the shorter side
  fps: null  # the source's by default
  holdout: null  # the share of episodes to validate on; by default 0.1 for imitation with no simulator, or else 0

env:
  id: null  # a Gymnasium id
  kwargs: {}
  pad_observation: 0

action:  # bounds, as one number or one per column; the environment's or else the data's by default
  low: null
  high: null

train:
  steps: 1000000
  batch_size: 256
  # Where given, these three replace the algorithm's own, in every stage.
  clip: null  # the largest gradient norm
  schedule: null  # constant, cosine or linear
  warmup: null  # in updates

eval:
  every: 10000
  episodes: 10  # 0 turns evaluation off
  batch_size: 10
  max_steps: null  # the environment's own limit by default
  seed: ${seed}
  video: last  # true, false, or last for the final evaluation alone

log:
  every: 1000
  logger: null  # tensorboard or wandb
  project: rlpipe  # for wandb

checkpoint:
  every: 10000
  keep: 3

# rlpipe keeps its own run folder and messages, so Hydra writes nothing.
hydra:
  help:
    header: |
      Train a policy: python -m rlpipe.train task=NAME algo=NAME [KEY=VALUE ...]
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs
    subdir: .
  job:
    chdir: false
