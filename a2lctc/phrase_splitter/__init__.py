"""The phrase splitter: rules and a linear classifier that split English instructions into commands."""
