"""Learning from the attempts that follow feedback, so that the first attempt needs none.

Each step is an attempt at the whole task, with its score in `turn_score`, as in `--env retry`.
"""
