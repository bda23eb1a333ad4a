"""What a plugin implements: algorithms and devices, with the options, hooks and registry."""
