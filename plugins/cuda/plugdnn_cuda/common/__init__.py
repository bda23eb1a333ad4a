"""What the kernel families share: element types, image geometry and the epilogue."""
