"""The `wardwire` command: a thin front on the engine.

Commands import what they need when they run, so that `--help` and the light commands start quickly.
"""
