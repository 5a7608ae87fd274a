"""From a recipe file to stages, each with its own arguments."""
