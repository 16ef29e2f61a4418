"""The verdict of `check`: whether a Hessian agrees with differences, and why not.

Begin at `verdict.judge`, which runs four stages:

1. `rule/` judges our Hessian block by block, from differences along a few directions.
2. `methods/` differences single entries, as Bishop does: the printed discrepancies, `--eps` and `--sweep`.
3. `supplied/` compares the user's own matrix or gradient with ours, and names what is wrong with it.
4. `limits` applies the user's limits on curvature and discrepancy.

They take `settings`, and answer in the records of `blocks` and `outcomes`.
"""
