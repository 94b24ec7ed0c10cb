"""A seeded random sweep over every layer, against the best peer and the hardware's floor."""
