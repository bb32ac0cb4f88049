"""Around the pretraining loop: its budget, its log, its folder, and the compiled step."""
