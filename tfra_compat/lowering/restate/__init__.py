"""Restates the user's graph, so that lookups are direct and gradients are rows."""
