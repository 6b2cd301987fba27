"""The IPython side: magics, the failure handler and the history of cells."""
