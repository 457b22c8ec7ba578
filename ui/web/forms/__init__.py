"""From what a tab's form holds to a request, and back. Nothing here knows a model by name."""
