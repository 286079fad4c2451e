# BC on the best episodes. Their share is data.best_fraction, in presets.yaml.
defaults: [bc, _self_]
