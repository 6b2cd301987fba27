"""The checks of the gradients themselves. `checks.py` ties them to a tracker."""
