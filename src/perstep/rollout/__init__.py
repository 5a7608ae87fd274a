"""Playing episodes: a policy in an environment, many at a time."""
