"""Around the fine-tuning loop: task files, jobs and results."""
