"""Reports for people to read, and exports for other tools."""
