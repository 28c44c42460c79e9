"""A JAX function's candidates: listing, checking, timing and recording them."""
