"""Has the start-up hook make a standby process, which does this one's imports again."""

from __future__ import annotations

import sys
import threading

from sgang._keep.agent import Agent


def start_standby(agent: Agent) -> None:
    """After a step, by when the libraries have imported all that they load on first use."""
    hook = sys.modules.get("_sgang_rescue")
    if agent.job.pop("wants_standby", False) and hook is not None:
        threading.Thread(target=hook.start_standby, daemon=True).start()
