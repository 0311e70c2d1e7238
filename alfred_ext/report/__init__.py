"""Self-contained HTML reports of alignments, agent predictions, rollouts and learned words."""
