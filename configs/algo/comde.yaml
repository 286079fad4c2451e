_target_: rlpipe.objectives.comde.ComDe
modules: [low_policy, termination]  # and seq2seq, the planner
table: null  # an .npz file with a vector for each skill and phrase; one-hot by default
hidden: [128, 128, 128, 128]
policy_lr: 1.0e-4
termination_lr: 1.0e-4
termination_clip: 10.0
widen: 1  # steps before a skill's last that count as its end too
shortest_skill: 1  # in rollouts, the steps of a skill before the termination model is first asked
ask_every: 1
planner_lr: 1.0e-4
planner_width: 128
heads: 4
dropout: 0.1
