"""Where router and engine meet: traces, a fleet on a virtual clock, and the demo."""
