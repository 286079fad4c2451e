TINY = {"chunk": 5, "width": 16, "heads": 2, "feedforward": 16, "latent_layers": 1, "encoder_layers": 1}
TINY |= {"blocks": [1], "pretrained": None}
