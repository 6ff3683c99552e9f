"""Moving blocks from the engine that prefilled a prompt to the one that decodes it."""
