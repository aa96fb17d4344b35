"""Elementwise arithmetic on a whole table: penalties, dense optimizer steps, moving averages.

A table is its stored rows and its pools, so such arithmetic needs no tensor of the declared shape.
`terms.py` parses it, `sinks.py` finds the ops in which it ends, `schedule.py` keeps their order,
and `programs.py` turns each into a program for kernels/table/program.h. `planner.py` joins these.
"""
