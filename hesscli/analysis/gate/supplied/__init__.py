"""The user's own Hessian or gradient.

`compare` holds it to a `standard`, which allows for `round_off`, and `outcome` words the result. If it fails,
`causes` tries the usual slips in each of the `orders`.
"""
