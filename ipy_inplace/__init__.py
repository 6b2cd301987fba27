"""Name the line behind PyTorch's in-place autograd error, and check a fix."""
