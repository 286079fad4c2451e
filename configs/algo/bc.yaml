_target_: rlpipe.objectives.bc.BC
hidden: [256, 256]
lr: 3.0e-4
