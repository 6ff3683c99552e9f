"""Where the runners live: in this process, in child processes, or on Ray."""
