"""Everything of rtj that runs in a training pod."""
