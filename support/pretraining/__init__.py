"""Around the pretraining loop: from flags to a run, its clock, log and folder, and the compiled step."""
