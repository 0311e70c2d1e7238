"""Training data for the agents with a map: replayed demonstrations, an oracle, DAgger and mirroring."""
