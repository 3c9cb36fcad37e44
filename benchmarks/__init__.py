"""Times cacheguard beside its peers. `scripts/bench` runs it."""
