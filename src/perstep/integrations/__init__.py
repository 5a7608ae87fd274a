"""Step credit inside other trainers."""
