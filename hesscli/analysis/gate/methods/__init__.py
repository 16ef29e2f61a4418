"""Bishop's three methods side by side, entry by entry.

`three_ways` compares their `estimates`, and `causes` says how each method came out.
"""
