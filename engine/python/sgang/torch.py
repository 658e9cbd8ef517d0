"""For `import sgang.torch as hvd`."""

from sgang import *  # noqa: F403
