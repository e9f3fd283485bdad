"""Bytes to facts, results to bytes, and their transports."""
