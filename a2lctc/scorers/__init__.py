"""The learned scorers, which implement `a2lctc.scorer.Scorer`, and their training."""
