"""Checkpoints, and Hugging Face models in and out."""
