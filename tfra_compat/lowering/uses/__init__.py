"""A planner for each kind of op that uses a table, with the edits that serve it."""
