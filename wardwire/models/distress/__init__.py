"""Pre-screening for psychiatric distress at an eye clinic."""
