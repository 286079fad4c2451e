# BC on the best episodes. presets.yaml gives their share and how they are ranked.
defaults: [bc, _self_]
