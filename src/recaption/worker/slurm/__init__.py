"""A job as a Slurm array: what is pinned when it is submitted, and the script that each task runs."""

__all__: list[str] = []
