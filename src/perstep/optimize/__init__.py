"""Learning with a prompt or a memory in place of weights."""
