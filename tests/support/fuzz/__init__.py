"""Random calls of every operator, against the references.

operands    a tensor's values, its layout and the guard bytes around it
calls       draws a call, at large or with one kernel in mind
campaign    chooses calls, and kernels to force on each, until all have had their share
judging     runs a call on its kernels, and compares
"""
