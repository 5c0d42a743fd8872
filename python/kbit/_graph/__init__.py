"""Turns a function of fixed tensors into a GPU graph that is faster than its plain capture.

`trace` lists the function's operators, `rewrite`, `join` and `fuse` make them fewer, `streams`
lets those that do not depend on each other overlap, and `capture` records the result.
"""
