"""Runs inside a sandbox, and executes the commands that a Cluster sends it, one JSON line each."""

import json
import os
import subprocess
import sys


def main() -> None:
    for line in sys.stdin:
        argv, env, stdin, seconds = json.loads(line)
        try:
            done = subprocess.run(
                argv,
                env={**os.environ, **env},
                input=stdin,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=seconds,
            )
            answer = [done.returncode, done.stdout, done.stderr]
        except subprocess.TimeoutExpired as expired:
            answer = [124, repr(expired.stdout), f"timed out\n{expired.stderr!r}"]
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
