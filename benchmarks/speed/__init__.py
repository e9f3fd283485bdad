"""Speed beside peers, in one run. All patients are simulated, but for the MIMIC and corpus files."""
