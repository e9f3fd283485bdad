"""Run each as `python -m benchmarks.NAME`. The last line that it prints is one JSON object."""
