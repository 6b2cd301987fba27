"""`python -m ipy_inplace`."""

import sys

from ipy_inplace.entry.command import main

if __name__ == "__main__":
    sys.exit(main())
