"""Episodes to episodes: filters, splits and pairs."""
