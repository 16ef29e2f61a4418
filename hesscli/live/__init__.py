"""Models that are alive in the caller's process. Only this package imports a framework or runs a model.

    batches.py        tensors, loaders and data sets, as arrays
    torch_inputs.py   which of a batch's tensors a module takes
    torch_module.py   a module, exported in memory for the reader of `.pt2`
    torch_criteria.py torch's loss objects
    keras_model.py    a Keras model, saved for the reader of Keras's files
    keras_export.py   one with layers of the user's own, exported as a module
    agreement.py      holds what was read against the model's own outputs and gradient

A module that imports a framework is itself imported only when it is needed.
"""
