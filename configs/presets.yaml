# What differs from the defaults: by algorithm, then by task. Both are shell patterns, and later entries win.
# `d4rl-antmaze` and `ogbench` stand for those families of tasks, whose names overlap.
# The task `table` stands for any table of logs, on which rewards are scaled and runs are short.
# The task `finetuning` gives the default of online.ratio for a trained policy that goes online beside recorded data.
# The values for D4RL's tasks are CORL's (github.com/corl-team/CORL). docs/algorithms.md lists the departures.
act:
  "*":
    train: {steps: 80000, batch_size: 8}

act_small:
  "*": &small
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
    <<: *small
    train: {steps: 20000, batch_size: 128}

flow:
  "*":
    data: {image_size: 224}
    encoder: {name: resnet18_imagenet}
    augment: &wordings {instruction: 0.2}
    train: {steps: 100000, batch_size: 64, ema: 0.999}

flow_small:
  "*":
    <<: *small
    augment: *wordings
    train: {steps: 20000, batch_size: 128}

discrete_iql:
  table:
    algo: {hidden: [64, 64], actor_lr: 3.0e-3, critic_lr: 3.0e-3, value_lr: 3.0e-3, weight_decay: 0.1, tau: 0.1}
    train: &table {batch_size: 512, schedule: cosine}

discrete_cql:
  table:
    algo: {hidden: [64, 64], lr: 3.0e-3, tau: 0.1, alpha: 0.05}
    train: *table

bc:
  table:
    algo: {hidden: [64, 64], lr: 1.0e-3}
    train: *table

bc_best:
  "*":
    data: {best_fraction: 0.1, best_discount: 1.0}

dt:
  "*":
    train: {steps: 100000, batch_size: 64}
  halfcheetah-*: &dt_locomotion
    algo: &dt_algo {lr: 8.0e-4, reward_scale: 0.001, target_return: 12000.0}
    train: {batch_size: 4096}
    eval: {episodes: 100, batch_size: 50}
  hopper-*:
    <<: *dt_locomotion
    algo: {<<: *dt_algo, target_return: 3600.0}
  walker2d-*-v?:
    <<: *dt_locomotion
    algo: {<<: *dt_algo, target_return: 5000.0}
  walker2d-demo:  # for a short run
    algo: {lr: 8.0e-4, warmup: 500}
  d4rl-antmaze:
    algo: {reward_scale: 1.0, target_return: 1.0}
  maze2d-*-v1:
    <<: *dt_locomotion
    algo: &dt_unscaled {lr: 8.0e-4, reward_scale: 1.0, target_return: 280.0}
  pen-*: {<<: *dt_locomotion, algo: {<<: *dt_unscaled, target_return: 3100.0}}
  door-*: {<<: *dt_locomotion, algo: {<<: *dt_unscaled, target_return: 2900.0}}
  hammer-*: {<<: *dt_locomotion, algo: {<<: *dt_unscaled, target_return: 12800.0}}
  relocate-*: {<<: *dt_locomotion, algo: {<<: *dt_unscaled, target_return: 4300.0}}

comde:
  "*":
    data: {holdout: 0.1}
  skills-demo:
    algo:
      modules: [low_policy, termination, seq2seq]
      hidden: [128, 128, 128]
      policy_lr: 2.0e-3
      termination_lr: 2.0e-3
      planner_lr: 2.0e-3
      planner_width: 48
      dropout: 0.0
      widen: 2

dqn:
  "*":
    train: {batch_size: 64}
  highway-multi:
    algo: {hidden: [256, 256], head_hidden: [256], n_step: 10, discount: 0.8, target_every: 50, epsilon_steps: 1500}

rebrac:
  "*":
    train: {batch_size: 1024}
  halfcheetah-random-v?: {algo: {actor_beta: 0.001, critic_beta: 0.1}}
  halfcheetah-full-replay-v?: {algo: {actor_beta: 0.001, critic_beta: 0.1}}
  halfcheetah-medium-v?: {algo: {actor_beta: 0.001}}
  halfcheetah-medium-replay-v?: {algo: {critic_beta: 0.001}}
  halfcheetah-medium-expert-v?: {algo: {critic_beta: 0.1}}
  hopper-random-v?: {algo: {actor_beta: 0.001}}
  hopper-expert-v?: {algo: {actor_beta: 0.1, critic_beta: 0.1}}
  hopper-medium-replay-v?: {algo: {actor_beta: 0.05, critic_beta: 0.5}}
  hopper-medium-expert-v?: {algo: {actor_beta: 0.1}}
  walker2d-random-v?: {algo: {critic_beta: 0.0}}
  walker2d-expert-v?: {algo: {critic_beta: 0.5}}
  walker2d-medium-v?: {algo: {actor_beta: 0.05, critic_beta: 0.1}}
  walker2d-medium-replay-v?: {algo: {actor_beta: 0.05}}
  d4rl-antmaze:
    algo: {actor_lr: 3.0e-4, critic_lr: 5.0e-5, discount: 0.999, reward_scale: 100.0}
    train: {batch_size: 256}
  antmaze-umaze-v?: {algo: {actor_beta: 0.003, critic_beta: 0.002}}
  antmaze-umaze-diverse-v?: {algo: {actor_beta: 0.003, critic_beta: 0.001}}
  antmaze-medium-play-v?: {algo: {actor_beta: 0.001, critic_beta: 0.0005}}
  antmaze-medium-diverse-v?: {algo: {actor_beta: 0.001, critic_beta: 0.0}}
  antmaze-large-play-v?: {algo: {actor_beta: 0.002, critic_beta: 0.001}}
  antmaze-large-diverse-v?: {algo: {actor_beta: 0.002, critic_beta: 0.002}}
  maze2d-*:
    algo: {actor_lr: 3.0e-4, critic_lr: 3.0e-4, actor_beta: 0.003, critic_beta: 0.001}
    train: {batch_size: 256}
  pen-*: &rebrac_adroit
    algo: {actor_lr: 3.0e-4, critic_lr: 3.0e-4}
    train: {batch_size: 256}
  door-*: *rebrac_adroit
  hammer-*: *rebrac_adroit
  relocate-*: *rebrac_adroit
  pen-human-v?: {algo: {actor_beta: 0.1, critic_beta: 0.5}}
  pen-cloned-v?: {algo: {actor_beta: 0.05, critic_beta: 0.5}}
  door-human-v?: {algo: {actor_beta: 0.1, critic_beta: 0.1}}
  door-cloned-v?: {algo: {critic_beta: 0.1}}
  door-expert-v?: {algo: {actor_beta: 0.05}}
  hammer-human-v?: {algo: {critic_beta: 0.5}}
  hammer-cloned-v?: {algo: {actor_beta: 0.1, critic_beta: 0.5}}
  relocate-human-v?: {algo: {actor_beta: 0.1}}
  relocate-cloned-v?: {algo: {actor_beta: 0.1}}
  relocate-expert-v?: {algo: {actor_beta: 0.05}}

gcbc:
  "*":
    train: &goal_batch {batch_size: 1024}

gciql:
  "*": {train: *goal_batch}
  pointmaze-*: {algo: {alpha: 0.003}}
  humanoidmaze-*: {algo: {alpha: 0.1, discount: 0.995}}
  antsoccer-*: {algo: {alpha: 0.1}}
  "*-giant-*": &far {algo: {discount: 0.995}}
  "*-stitch-*": &stitching {algo: {actor_random_goals: 0.5}}
  "*-explore-*": {algo: {alpha: 0.01, actor_random_goals: 1.0}}
  "*-play-v0": {algo: {alpha: 1.0}}
  "*-noisy-v0": {algo: {alpha: 0.03}}

hiql:
  "*": {train: *goal_batch}
  humanoidmaze-*: {algo: {subgoal_steps: 100, discount: 0.995}}
  "*-giant-*": *far
  "*-stitch-*": *stitching
  "*-explore-*": {algo: {beta: 10.0, actor_random_goals: 1.0}}
  "*-play-v0": &arm {algo: {subgoal_steps: 10}}
  "*-noisy-v0": *arm

fql:
  cube-*: {algo: {alpha: 300.0}}
  scene-*: {algo: {alpha: 300.0}}
  puzzle-*: {algo: {alpha: 1000.0}}
  antmaze-*-singletask-*: {algo: {aggregate: min}}
  "*-giant-*": *far
  humanoidmaze-*: *far
  antsoccer-*: *far
  d4rl-antmaze: {algo: {reward_shift: -1.0}}
  antmaze-large-diverse-v?: &large_maze {algo: {alpha: 3.0}}
  antmaze-large-play-v?: *large_maze
  pen-*: {algo: {alpha: 10000.0, aggregate: min}}
  pen-expert-v?: {algo: {alpha: 3000.0}}
  door-*: &fql_adroit {algo: {alpha: 30000.0, aggregate: min}}
  hammer-*: *fql_adroit
  relocate-*: *fql_adroit

rlpd:
  "*":
    train: {steps: 0}
    online: {steps: 250000, ratio: 0.5}
  d4rl-antmaze:
    algo: {hidden: [256, 256, 256], target_critics: 1, entropy_backup: false, reward_shift: -1.0}

tdmpc*:
  "*":
    data: {image_size: 84}
    train: {steps: 25000}
    online: {collect: episode, capacity: 10000}
    replay: {prioritized: true, final_beta: 0.4}
    eval: {every: 5000}
    log: {every: 250}
    checkpoint: {every: 5000}

tdmpc_small:
  "*":
    train: {steps: 10000, batch_size: 128}

"*":
  d4rl-antmaze:  # an episode scores 0 or 1, so ten of them say little
    eval: {episodes: 100, batch_size: 50, every: 100000}
  maze2d-*:
    eval: {episodes: 100, batch_size: 50}
  ogbench:  # its protocol has 50 episodes for each goal
    eval: {episodes: 50, every: 100000}
  highway-multi:  # highway-fast-v0 stands in for highway-v0, whose steps take many times as long
    env: {id: [highway-fast-v0, merge-v0, roundabout-v0]}
    train: {steps: 0, batch_size: 32}
    online: {steps: 60000, warmup: 600, capacity: 45000}
    eval: {every: 5000}
    log: {every: 500}
    checkpoint: {every: 5000}
  cartpole-multi-agent:
    action: {count: 2}
    train: {steps: 5000}
    eval: {env: CartPole-v1, agents: 2, every: 200}
    stop: {metric: eval.policies.main.return_mean, at_least: 450}
    log: {every: 50}
  metaworld-*:
    eval: {every: 10000}
  metaworld-mt?0:  # each copy of each environment takes 30 MB
    eval: {batch_size: 2}
  skills-demo:
    data: {window: 500, window_steps: 200}
    train: {steps: 2000, batch_size: 64, schedule: cosine}
    eval: {every: 500, episodes: 100, batch_size: 50}
    log: {every: 100}
    checkpoint: {every: 500}
  maze2d-demo:
    train: {steps: 20000}
    eval: {every: 4000, episodes: 20, batch_size: 20}
    log: {every: 250}
  walker2d-demo:
    train: {steps: 20000}
    eval: {every: 2000}
    log: {every: 250}

iql:
  finetuning: &uniform
    online: {ratio: uniform}
  table:
    algo: {hidden: [64, 64], actor_lr: 3.0e-3, critic_lr: 3.0e-3, value_lr: 3.0e-3, tau: 0.1, beta: 5.0, deterministic: true}
    train: *table
  walker2d-demo:  # for a short run: small networks, a quick actor, and advantages that leave most rows some weight
    algo: {hidden: [128, 128], actor_lr: 1.0e-3, return_span: 300.0}
  maze2d-demo:  # for a short run, in which the reward must travel far: a high expectile, and quick targets
    algo: {hidden: [128, 128], actor_lr: 1.0e-3, critic_lr: 1.0e-3, value_lr: 1.0e-3, tau: 0.05, expectile: 0.9}
  d4rl-antmaze:
    algo: {expectile: 0.9, beta: 10.0, reward_shift: -1.0}
  hopper-medium-v?:
    algo: {deterministic: true, return_span: 1000.0, tau: 0.001}
  hopper-medium-replay-v?:
    algo: {deterministic: true, return_span: 1000.0, tau: 0.001}
  hopper-medium-expert-v?:
    algo: {expectile: 0.5, beta: 6.0}
  pen-*: &iql_adroit
    algo: {expectile: 0.8, actor_dropout: 0.1}
  door-*: *iql_adroit
  hammer-*: *iql_adroit
  relocate-*: *iql_adroit
  kitchen-*:  # from IQL's authors, since CORL has no Kitchen
    algo: {beta: 0.5, actor_dropout: 0.1}

td3_bc:
  d4rl-antmaze:
    algo: {reward_shift: -1.0}

awac:
  finetuning: *uniform
  d4rl-antmaze:
    algo: {temperature: 0.1, reward_shift: -1.0}
  maze2d-*:
    algo: {temperature: 0.1}
  pen-*: &awac_adroit
    algo: {temperature: 0.1}
  door-*: *awac_adroit
  hammer-*: *awac_adroit
  relocate-*: *awac_adroit

cql:
  hopper-medium-v?:
    algo: {return_span: 1000.0}
  d4rl-antmaze:
    algo:
      hidden: [256, 256, 256, 256, 256]
      actor_lr: 1.0e-4
      alpha: 5.0
      backup_samples: 10
      target_gap: 0.8
      gap_floor: -200.0
      normalize: false
      reward_scale: 10.0
      reward_shift: -5.0
  maze2d-*:
    algo: {target_gap: 5.0}
  pen-*: &cql_adroit
    algo: {actor_lr: 1.0e-4, alpha: 1.0}
  door-*: *cql_adroit
  hammer-*: *cql_adroit
  relocate-*: *cql_adroit
