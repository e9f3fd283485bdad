"""Concepts, units, categories and code groups. Their tables are data files."""
