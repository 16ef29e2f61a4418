"""PyTorch's exported programs (`.pt2`), read without torch. See docs/pytorch.md.

archive.py      the zip and its tensors' bytes
exported.py     its JSON, as checked records
program.py      a `Model` whose `Program` is that graph
keras_program.py
                the same for a Keras model that was exported, with its names, masks and penalties
interpreter.py  runs the graph's nodes on symbolic values, which adds ops to a network
values.py       those values, and how each hides the batch
movement.py, arithmetic.py, contraction.py
                the primitives, each for constants, weights and computed values alike
detached.py     where `detach` changes the gradient, and where it does not
outputs.py      an output as a loss reads it
aten/           torch's operators, written in those primitives
"""
