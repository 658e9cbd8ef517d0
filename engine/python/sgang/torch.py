"""For `import sgang.torch as hvd`: the package's names, and a refusal for each that Horovod has and
it lacks."""

from __future__ import annotations

import sys
import types
from typing import Any

from sgang import *  # noqa: F403
from sgang._compression import Compressor as Compressor
from sgang._compression import FP16Compressor as FP16Compressor

NoneCompressor = Compressor


def _refused(name: str, instead: str) -> Any:
    """A class, so that a script that derives from it is told as well."""

    def refuse(*_: object, **__: object) -> None:
        raise NotImplementedError(f"sgang has no {name}; {instead}")

    return type(name, (), {"__new__": refuse})


run = _refused("horovod.run", "start the script with `sgang run` or `sgang submit`")
start_timeline = _refused("start_timeline", "set SGANG_TIMELINE to a directory")
stop_timeline = _refused("stop_timeline", "set SGANG_TIMELINE to a directory")
is_homogeneous = _refused("is_homogeneous", "compare the ranks' local_size()")

elastic = sys.modules[f"{__name__}.elastic"] = types.ModuleType(f"{__name__}.elastic")
for _name in ("run", "State", "ObjectState", "TorchState", "ElasticSampler"):
    setattr(elastic, _name, _refused(f"hvd.elastic.{_name}", "use sgang.Run to survive a death"))

# Scripts import from these modules of Horovod's too.
for _name in ("compression", "functions", "mpi_ops", "optimizer", "sync_batch_norm"):
    globals()[_name] = sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]
