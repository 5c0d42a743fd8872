"""Describes a model's class to the checkpoint library, by building it on the meta device.

checkpoint/model/description.h explains a description. scripts/generate_architectures.py makes the
library's table of them, and the command runs this package for a model that the table lacks.
"""
