"""HTTP: a thin front on the engine."""
