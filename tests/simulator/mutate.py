"""mutate.py SOURCE OUTPUT OLD NEW: copies a source file with one safeguard taken out."""

import sys
from pathlib import Path

source, output, old, new = sys.argv[1:]
text = Path(source).read_text()
if text.count(old) != 1:
    sys.exit(f"{source} has {old!r} {text.count(old)} times, not once")
Path(output).write_text(text.replace(old, new))
