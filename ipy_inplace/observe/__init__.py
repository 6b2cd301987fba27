"""What happened to tensors: saves, views and writes."""
