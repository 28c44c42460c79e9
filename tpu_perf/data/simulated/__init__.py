"""The demo collection: made-up programs, timed by a stated cost model."""
