"""A cache-aware router that follows every rank of a fleet."""
