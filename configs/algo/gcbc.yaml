_target_: rlpipe.objectives.gcbc.GCBC
hidden: [512, 512, 512]
lr: 3.0e-4
