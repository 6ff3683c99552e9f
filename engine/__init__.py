"""A small LLM engine, real or simulated: the reference producer of KV-cache events."""
