"""ASTM for laboratory analyzers: CLSI LIS1 framing and LIS2 records."""
