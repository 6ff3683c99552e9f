"""What computes a step: a cost model, or a model in torch."""
