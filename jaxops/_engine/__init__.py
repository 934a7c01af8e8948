"""Dynamic batching: from tokenised texts to their results, on every device."""
