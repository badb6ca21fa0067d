"""Which ranks are slow, and whether their node or their work is the cause.

`scores` holds NVRx's definitions. `judge` is fed one report per rank and interval; it asks `history` whether a
slowdown lasts, and `causes` whose it is. `replay` feeds it recorded steps.
"""
