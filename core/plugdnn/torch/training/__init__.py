"""The float path: layers with autograd, launched directly or through PyTorch's dispatcher."""
