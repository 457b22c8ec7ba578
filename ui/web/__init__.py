"""The page, its server and its API."""
