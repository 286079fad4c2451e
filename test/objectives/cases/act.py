TINY = {"chunk": 5, "width": 16, "heads": 2, "feedforward": 16, "latent_layers": 1, "encoder_layers": 1}
TINY |= {"blocks": [1], "pretrained": None}
SAME_NOISE = ("algo.dropout=0",)  # the masks of nn.Dropout depend on the compiler and on the rank
