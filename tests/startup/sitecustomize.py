"""For every process of `make test`. Imports and traces make many objects and little garbage."""

import gc

gc.set_threshold(100_000, 20, 20)
