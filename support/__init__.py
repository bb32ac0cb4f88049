"""What the five top-level files need beside the method. It takes plain values, and imports no command."""
