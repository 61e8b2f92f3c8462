"""Takes the name `mooncake`, but only where kvferry.compat.mooncake put this folder on the path."""

import pkgutil

# The rest of Mooncake, such as its store, still comes from the real package if that is installed.
__path__ = pkgutil.extend_path(__path__, __name__)
