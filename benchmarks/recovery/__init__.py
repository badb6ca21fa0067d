"""From a killed rank to the next finished step, for rtj and its peers, side by side on one sandbox."""
