"""What teachers and students are trained with: stored features, probes, batches, losses and the Lightning module."""
