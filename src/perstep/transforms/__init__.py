"""From episodes to what is learned from: filters, splits, verdicts, pairs, lessons and rows."""
