"""The reference, trials of edited code, and the judge that compares them."""
