"""Other packages that play and score episodes with a loop of their own."""
