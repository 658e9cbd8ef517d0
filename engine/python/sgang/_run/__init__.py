"""sgang.Run: a training loop whose steps are transactions."""

from sgang._run.run import Run

__all__ = ["Run"]
