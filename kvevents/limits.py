"""The process's limit on open files."""

import resource
from contextlib import suppress


def allow_open_files(num_files: int = 2**20) -> None:
    """Raise the soft limit, as far as allowed. Its usual 1,024 is reached by about 150 ranks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < num_files:
        wanted = min(num_files, hard) if hard > 0 else num_files
        with suppress(ValueError, OSError):  # macOS has a lower cap than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
