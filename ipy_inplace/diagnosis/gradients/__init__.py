"""From what the gradient checks saw to faults: one module for each kind."""
