_target_: rlpipe.objectives.dt.DecisionTransformer
context: 20  # steps
width: 128
layers: 3
heads: 1
feedforward: 512
dropout: 0.1
longest_episode: 1000  # later steps share the last one's embedding
lr: 1.0e-4
weight_decay: 1.0e-4
warmup: 10000
clip: 0.25
reward_scale: null  # by default, one over the largest return in the data
target_return: null  # what the policy is asked for; by default the best return in the data
