"""The schema of each stored file. Renaming a stored key needs a migration."""
