"""What the attention ops share: the portable path, positions, dropout and key splitting."""
