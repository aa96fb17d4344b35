"""`python -m tfra_compat` is the `tfra-compat` command."""

import sys

from tfra_compat.cli import main

if __name__ == "__main__":
    sys.exit(main())
