"""Accept datasets and images that are in memory."""
