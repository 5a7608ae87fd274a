"""A model's own chat format: messages to ids, and what it writes back to a message."""
