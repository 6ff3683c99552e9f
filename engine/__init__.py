"""A small LLM engine: the reference producer of KV-cache events."""
