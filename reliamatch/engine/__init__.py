"""The only optimizer loop. Every method trains through `trainer.Trainer`."""
