# A sweep as a Slurm job array: -m hydra/launcher=slurm. docs/scaling.md explains it.
defaults:
  - submitit_slurm

name: rlpipe
partition: null  # the cluster's default
gpus_per_node: 1  # 0 for none
cpus_per_task: 4
mem_gb: 16
timeout_min: 720
signal_delay_s: 120  # the time that a job gets to save, before its limit
max_num_timeout: 20  # how often a job may reach that limit and queue again
