"""A built network: prediction, cost, compaction and its file."""
