defaults: [act, _self_]
width: 64
heads: 4
feedforward: 256
dropout: 0.0
latent_size: 8
latent_layers: 1
encoder_layers: 2
distinct_queries: true
blocks: [1, 1]
pretrained: null
lr: 2.0e-3
backbone_lr: 5.0e-4
