"""Files as people really save them: text for a corpus, and tasks."""
