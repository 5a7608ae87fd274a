"""A run's whole configuration: gathered from a file and from arguments, checked, and saved."""
