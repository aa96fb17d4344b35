"""Every change that the package makes to TensorFlow: one file per seam, one ledger."""
