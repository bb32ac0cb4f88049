"""From text to a token store: sources, sentences, tokenizers and the corpus folder."""
