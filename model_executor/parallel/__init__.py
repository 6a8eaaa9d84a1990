"""One model on several processes. Rank 0 schedules and samples, and the others repeat its calls to the model."""
