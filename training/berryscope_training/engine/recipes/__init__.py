"""Initial weights and hyperparameters of each model family."""
