"""Facts, patient identity, the as-of view and results: plain types and rules, with no I/O."""
