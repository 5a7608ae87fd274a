"""From a source to its records, whatever kind of file holds them."""
