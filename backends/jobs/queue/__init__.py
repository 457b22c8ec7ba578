"""The page's jobs: their database, the worker that runs them, and their history."""
