"""Switch a new Python process to octavo, since its parent asked for that.

`replace_onnxruntime` puts this folder on PYTHONPATH, and Python imports a module of this name as it
starts. A Python of another environment, which has no octavo, is left as it is.
"""

import os
import sys
from importlib.util import find_spec

_folder = os.path.dirname(__file__)
_parent_prefix = os.environ.get("OCTAVO_SWITCHED_PREFIX")

sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != os.path.abspath(_folder)]
if _parent_prefix == sys.prefix and not find_spec("octavo"):  # The parent found it another way.
    sys.path.append(os.path.normpath(os.path.join(_folder, "..", "..", "..")))
if find_spec("octavo"):
    from octavo.compat.switch import install_finder

    install_finder()

# Run the module that this one hides, if there is one. Python expects ModuleNotFoundError if not.
del sys.modules[__name__]
__import__(__name__)
