"""Which re-run fails as the user's run did, and whether its line can be trusted."""
