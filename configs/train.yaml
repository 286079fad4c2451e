# Every setting of a run. docs/configuration.md explains them.
defaults:
  - _self_
  - algo: iql
  - task: walker2d-demo
  - optional hydra/preset: ${rlpipe_preset:${algo},${task}}
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
seeds: null  # a list to train together in place of seed, each into seed-N/
device: auto  # auto, cpu, cuda, cuda:N or mps
amp: false  # false, true, bf16 or fp16
compile: auto  # auto, true or false
cuda:  # without effect on a CPU
  graph: false  # capture the compiled update as a CUDA graph
  table: auto  # auto keeps the data on the GPU if it fits; host never does
  tf32: true  # multiply fp32 matrices in TensorFloat-32; null leaves PyTorch's switch as it is
  cudnn_benchmark: true  # let cuDNN time its convolutions and keep the fastest; null as above

out: null  # the run folder; a new one under runs/ by default. In a sweep, the folder for all its runs
resume: null  # a run folder to continue
init: null  # a run folder whose weights and normaliser start this run

data:
  path: null  # a file, a folder, a glob, an id or a list of them, in place of the task's own data
  format: null  # the reader, such as d4rl or rllib; the content decides by default
  columns:  # the source's columns by their roles. A table needs them; in a robot's recording they replace the reader's choice
    observation: null  # a name or a list
    action: null  # a name or a list
    categorical: null  # those of the above whose numbers are labels
    reward: null
    cost: null  # in place of reward
    episode: null  # the id that groups rows
    order: null  # what sorts an episode's rows
    terminal: null
    timeout: null
    not_terminal: null  # in place of terminal
    probability: null  # that of the logged action
    action_mask: null  # the actions that were allowed
    instruction: null  # the task's text
  reward_scale: null  # a factor on the rewards in training, or auto to measure one; by default auto for a table, or else 1
  normalize: null  # quantile maps each column's 1st and 99th percentiles to -1 and 1; by default the algorithm's own way
  weights: null  # with a list of sources, each one's share of every batch
  follow_links: false  # allow symbolic links that lead outside the data set
  frames: auto  # cache decodes all frames once; video decodes them as they are sampled; auto chooses; compact encodes them again
  time_limit: null  # the environment's step limit, for data that does not mark timeouts
  cameras: null  # those to use, or [] for none; by default all for ACT, Diffusion and TD-MPC, or where there is no state
  image_size: null  # [height, width], or a limit on the shorter side
  fps: null  # the source's by default
  holdout: null  # the share of episodes to validate on; by default 0.1 for imitation with no simulator, or else 0
  policy: null  # in an RLlib log of several policies, the one to keep
  skip_damaged: false  # leave out damaged lines, episodes and files, and report them
  # Repairs, with rows and episodes numbered as rlpipe.audit gives them:
  timeout_at: null  # a terminal that ends an episode of this length is a timeout
  cut_at: null  # rows that end an episode
  exclude_episodes: null
  window: null  # the number of files to hold in memory at a time; all by default
  window_steps: null  # updates on each shard of that many files; by default an equal share of the run, up to 5,000
  qlearning_dataset: false  # train on the rows of d4rl.qlearning_dataset, faults included, as papers do
  best_fraction: 1.0  # train on this share of the episodes, those with the highest return
  best_discount: 0.99  # of that return

env:
  id: null  # a Gymnasium id, or a list of them with equal spaces
  kwargs: {}
  pad_observation: 0
  one_hot: true  # false leaves discrete observations as numbers
  instruction: null  # what to tell a policy that reads instructions; by default the environment's own

encoder:  # how frames and instructions become features
  name: null  # conv, resnet18, resnet18_imagenet, dinov2 or MODULE.CLASS of your own; by default the algorithm's own, or else conv
  kwargs: {}
  shift: null  # the largest random shift of frames, in pixels; by default 4 in 84 for RL, or else 0
  cache: true  # keep a frozen encoder's features on disk, where no augmentation changes the frames
  language: null  # read each row's instruction; by default flow does, where the data has more than one
  language_model: sentence-transformers/all-MiniLM-L6-v2  # a model on the hub, or a folder

augment:  # the largest random changes, in training alone
  brightness: 0.0  # a factor from 1 - x to 1 + x, as are the next two
  contrast: 0.0
  saturation: 0.0
  hue: 0.0  # a share of the colour circle
  rotation: 0.0  # in degrees
  crop: 0.0  # the share of each side that is cut off. The rest is enlarged to the frame's size
  instruction: 0.0  # noise on the instruction's embedding, as a share of the distance between near instructions

action:  # bounds, as one number or one per column; the environment's or else the data's by default
  low: null
  high: null
  count: null  # the number of choices, for discrete actions
  relative: false  # learn a chunk as differences from the state at which it is planned
  absolute: null  # the names or places of the values that stay absolute; by default the grippers, found by name

train:
  steps: 1000000  # updates on recorded data
  batch_size: 256
  ema: null  # the decay of a moving average of the weights, such as 0.999. The average is evaluated and saved
  # Where given, these three replace the algorithm's own, in every stage.
  clip: null  # the largest gradient norm
  schedule: null  # constant, cosine or linear
  warmup: null  # in updates

online:
  steps: 0  # environment steps, after the updates on recorded data
  ratio: null  # the online share of each batch, or uniform; by default 1 without data, or else 0.5 or the algorithm's own
  schedule: null  # restart or continue the learning-rate schedules; by default restart for a trained policy
  warmup: null  # steps before the first update; by default none for a trained policy, or else a tenth, up to 5,000
  updates_per_step: 1.0
  envs: 1  # environments that step side by side
  collect: step  # step, or episode to update only between episodes
  capacity: 1000000  # online rows to keep
  max_steps: null  # the environment's own limit by default

replay:
  prioritized: false
  alpha: 0.6
  beta: 0.4  # the exponent of the importance weights, which moves to final_beta over the run
  final_beta: 1.0

eval:
  every: 10000
  episodes: 10  # in each environment; 0 turns evaluation off
  steps: null  # in place of that, play whole episodes until they add up to this many steps
  epsilon: 0.0  # the share of random actions
  batch_size: 10
  max_steps: null  # the environment's own limit by default
  seed: null  # the run's own by default
  video: last  # true, false, or last for the final evaluation alone
  reference_returns: null  # the returns that score 0 and 100; the task's or the data's by default
  delay: 0  # the steps from an observation until the chunk that is planned from it arrives
  # Among several agents, in place of env.id:
  env: null  # a PettingZoo id, MODULE:FUNCTION that makes a parallel environment, or with `agents` a Gymnasium id
  env_kwargs: {}
  agents: null  # give each of so many agents its own copy of a Gymnasium environment
  policies: {}  # run folders by name, beside `main` (this run) and `random`
  mapping: {first: main, others: random}  # policies by an agent's name, its kind, `first` or `others`

stop:  # end the run once a logged metric reaches a bound
  metric: null
  at_least: null
  at_most: null

log:
  every: 1000
  logger: null  # tensorboard or wandb
  project: rlpipe  # for wandb

checkpoint:
  every: 10000
  keep: 3

# rlpipe keeps its own run folder and messages, so Hydra writes only a sweep's multirun.yaml.
hydra:
  help:
    header: |
      Train a policy: rlpipe train [-m] [--config-dir DIR] task=NAME algo=NAME [KEY=VALUE ...]
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs
    subdir: .
  job:
    chdir: false
