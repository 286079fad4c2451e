defaults: [flow, _self_]
chunk: 16
execute: 8
patch: 4
hidden: [256, 256]
width: 96
heads: 2
feedforward: 192
layers: 2
sampling_steps: 5
lr: 2.0e-3
backbone_lr: 1.0e-4
warmup: 200
