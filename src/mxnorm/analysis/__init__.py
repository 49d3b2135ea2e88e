"""Error measurements for the norms and the formats."""
