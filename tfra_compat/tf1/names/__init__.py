"""Finds today's object for a name of TensorFlow 1.15, or says that there is none.

`listing.py` has the names, `finding.py` finds their objects, and `modules.py` hands them out.
Nothing is looked up before a program asks, so the same code serves every TensorFlow.
"""
