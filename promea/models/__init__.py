"""Networks, the aligner, the classifier that combines them, and its serialization."""
