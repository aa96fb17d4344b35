"""Legacy programs that know nothing of the swap, and the driver that shows it."""
