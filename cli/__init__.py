"""The `kvevents` command."""
