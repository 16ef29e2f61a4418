"""Keras 2 and 3 files, read without Keras. docs/keras-files.md lists the containers and the refusals."""
