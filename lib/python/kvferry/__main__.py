"""`python -m kvferry` is the `kvferry` command."""

import sys

from .cli import main

sys.exit(main())
