defaults: [diffusion, _self_]
widths: [32, 64]
step_size: 32
condition_hidden: [512, 512, 128]
blocks: [1, 1]
prediction: sample
sampler: ddim
sampling_steps: 10
lr: 2.0e-3
backbone_lr: 5.0e-4
