_target_: rlpipe.objectives.diffusion.Diffusion
history: 2  # the number of observations that a plan starts from
horizon: 16  # the number of actions denoised, from the oldest observation's step on
execute: 8  # steps between two plans
widths: [512, 1024, 2048]
kernel: 5
step_size: 128  # of the noise step's embedding
condition_hidden: []  # layers that mix the observations before the U-Net gets them
blocks: [2, 2, 2, 2]  # ResNet-18
pretrained: null  # a model on the hub, or a file
keypoints: 32
crop_share: 0.875  # 84 of 96
noise_steps: 100
prediction: epsilon  # the noise, or `sample` for the clean actions
sampler: ddpm  # or ddim
sampling_steps: 100
lr: 1.0e-4
backbone_lr: 1.0e-4
weight_decay: 1.0e-6
warmup: 500
