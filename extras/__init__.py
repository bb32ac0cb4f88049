"""Systems from outside the paper, one file each. They are reached by name: see encoders.py and systems.py."""
