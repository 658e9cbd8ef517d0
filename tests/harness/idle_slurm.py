"""A Slurm that takes any job, and runs none."""

from harness.workspace import Workspace


def pretend_slurm(workspace: Workspace) -> None:
    workspace.write_program("slurm/sbatch", "#!/bin/sh\necho 7\n")
    for name in ("scontrol", "squeue"):
        workspace.write_program(f"slurm/{name}", "#!/bin/sh\n")
    workspace.env |= workspace.path_with("slurm")
