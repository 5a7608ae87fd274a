"""A critic in training: its reviews, the revisions that follow them, and what it learns from."""
