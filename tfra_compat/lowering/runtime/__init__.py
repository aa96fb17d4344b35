"""What a table needs in a running job: devices, other tasks, time, figures and safe saves."""
