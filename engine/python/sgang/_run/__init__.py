"""sgang.Run: a training loop whose steps are transactions."""

import os

from sgang._run.run import Run
from sgang._run.signals import shield_loaders

__all__ = ["Run"]

# In a job, at once: a loader may start its workers before there is a Run.
if os.environ.get("SGANG_CHECKPOINT_DIR"):
    shield_loaders()
