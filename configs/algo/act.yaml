_target_: rlpipe.objectives.act.ACT
chunk: 100  # the number of actions in a plan
execute: null  # steps between two plans; by default a whole chunk, or 1 under ensemble
ensemble: null  # temporal ensembling's decay; the paper's is 0.01
width: 512
heads: 8
feedforward: 3200
dropout: 0.1
latent_size: 32
latent_layers: 4
encoder_layers: 4
decoder_layers: 1  # the original builds 7, and reads the first one's output
distinct_queries: false  # start the decoder from its position embeddings, not from zeros
blocks: [2, 2, 2, 2]  # ResNet-18
pretrained: timm/resnet18.a1_in1k  # a model on the hub, a file, or null
kl_weight: 10.0
lr: 1.0e-5
backbone_lr: 1.0e-5
weight_decay: 1.0e-4
