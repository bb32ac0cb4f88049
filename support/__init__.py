"""Plumbing, one file a chore. Nothing here is public: the commands' flags and files are."""
