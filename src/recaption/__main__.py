"""`python -m recaption`."""

import sys

from recaption.cli import main

sys.exit(main())
