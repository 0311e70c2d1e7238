"""Training and offline evaluation of the agents."""
