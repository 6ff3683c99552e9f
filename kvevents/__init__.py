"""KV-cache events: their types, a publisher and a subscriber."""
