"""A local page for logs and runs."""
