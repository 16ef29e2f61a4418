"""The verdict of `check`: whether a Hessian agrees with finite differences, and why not. Read in this order:

1. `settings`: what a user can ask.
2. `blocks`: the records of what was found.
3. `steps`: differences along one direction at many steps, with error bars.
4. `plan`: the rows, directions and matrix that the budget affords.
5. `probes`: our Hessian, judged block by block along seeded directions.
6. `methods`: single entries by Bishop's formulas, and each method's outcome.
7. `trial`: the user's matrix, gradient or function beside ours, and the round-off that it is allowed.
8. `causes`: the usual slips and weight orders.
9. `supplied`: the outcome of a trial.
10. `verdict`: `judge`, which runs it all and applies the user's limits.
"""
