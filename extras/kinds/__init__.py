"""Kinds of fine-tuning task that the paper does not have. Each is a support.seams.kind.Kind."""
