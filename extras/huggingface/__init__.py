"""Hugging Face models and tokenizers in and out, without transformers."""
