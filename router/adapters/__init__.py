"""The router inside gateways that users already run. Each module imports its host."""
