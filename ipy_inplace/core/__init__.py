"""Plain data and small tools that every other part uses."""
