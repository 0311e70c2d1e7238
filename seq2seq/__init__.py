"""CNN-LSTM models with progress monitors, trained on token ids, named observation arrays and phrase ids."""
