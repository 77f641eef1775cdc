"""From a plan to batches: the choice of executor, the memory budget and the audit."""
