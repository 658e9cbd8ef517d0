"""Where the things under test are."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("SGANG_BUILD", ROOT / "build"))
SGANG = BUILD / "bin/sgang"
FASHION = Path("/usr/share/datasets/fashion-mnist")
