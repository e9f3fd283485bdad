"""The model contract, bundles, and the models themselves."""
