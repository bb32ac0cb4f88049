"""finetune.py beyond the paper. Its `main` hands such a command line to command.py, which calls its loop."""
