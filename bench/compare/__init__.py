"""Times symmem in turns with its peers, and judges the ratios against the project's targets."""
