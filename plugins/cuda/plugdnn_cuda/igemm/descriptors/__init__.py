"""KernelDesc, its notation, and the rules that a descriptor must meet."""
