"""The command that serves a model and records what agents do with it."""
