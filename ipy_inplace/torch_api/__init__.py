"""Every private name of torch, and what the rest needs to know of graphs and operations."""
