"""sgang's start-up hook. Python imports it from PYTHONPATH before it runs a rank's program.

Every Python that the rank starts reads this file, so it has nothing that an old one cannot parse.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))

if sys.hexversion >= 0x03070000:
    try:
        __import__("_sgang_rescue").watch()
        __import__("_sgang_launchers").watch()
    except Exception as error:
        sys.stderr.write("sgang: the start-up hook is left out: " + repr(error) + "\n")

# The environment's own sitecustomize, which this one hides, runs in its place.
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
_own = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _own)
    if "_sgang_rescue" in sys.modules:
        sys.modules["_sgang_rescue"].stand_by()
    # A standby process that could not wait must not run the script.
    if "SGANG_STANDBY" in os.environ:
        os._exit(1)
