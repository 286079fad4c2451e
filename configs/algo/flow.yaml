_target_: rlpipe.objectives.flow.Flow
chunk: 32  # the number of actions in a plan
execute: 16  # steps between two plans
realtime: true  # guide each plan to join what is left of the one before
patch: 1  # actions in one token
hidden: [1024]  # the layers that turn the observation's features into the condition
width: 512
heads: 8
feedforward: 2048
layers: 6
sampling_steps: 10
lr: 1.0e-4
backbone_lr: 1.0e-5  # for a pretrained image encoder that is not frozen
weight_decay: 0.01
warmup: 1000
