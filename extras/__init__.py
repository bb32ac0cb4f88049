"""Everything from outside the paper, in a folder for each subject."""
