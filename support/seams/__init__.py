"""What the loops ask of a pretraining task and of a kind of fine-tuning task. The third seam is model.Encoder."""
