"""The checks behind `kvevents doctor`."""
