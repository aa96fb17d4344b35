"""Turns the patches on and off, and holds the options that they run under."""

from tfra_compat.patches import report


def install(options):
    report.start()


def uninstall():
    pass


def explain(graph):
    return []
