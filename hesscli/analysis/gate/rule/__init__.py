"""The verdict on our own Hessian.

`plan` fits the work to the budget, on `less_data` if it must, and `matrix_sample` does so for the matrix.
`probing` draws directions and measures a `ladder` of differences along each, and `readings` gathers what the
ladders show of each block.
"""
