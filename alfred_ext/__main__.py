"""`python -m alfred_ext`, which is also how torchrun starts the command."""

import sys

from alfred_ext.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
