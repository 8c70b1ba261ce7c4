"""`python -m ooc`, which is the same as the command `ooc`."""

import sys

from ooc.cli import main

if __name__ == "__main__":
    sys.exit(main())
