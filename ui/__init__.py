"""What people touch: set-up, the command line and the page."""

import os

# The hub's client reads this when it is first imported. Workers inherit it.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
