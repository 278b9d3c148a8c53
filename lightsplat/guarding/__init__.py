"""The machinery that the three guards share: one supervisor for each Trainer."""
