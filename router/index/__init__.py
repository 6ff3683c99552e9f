"""Which rank holds which prefixes: flat tables, and the kernels that work on them."""
