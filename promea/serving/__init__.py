"""`Model`, batched inference, and the optimized copy of a backbone."""
