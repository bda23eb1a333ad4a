"""What the CPU plugins share. Each links this folder into its package, as `common`."""
