"""Judges that read a trained reward model."""
