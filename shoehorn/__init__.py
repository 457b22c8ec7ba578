"""Plans and runs Shoehorn's jobs from Python. Only the names here are public.

import shoehorn

request = {"model": "starter", "prompt": "a red circle moving left"}
print(shoehorn.plan(request, preset="8gb").seconds)
print(shoehorn.run(request, "out").outputs[0])
"""

import os

# The hub's client reads this when it is first imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

from backends.engine.progress import Progress
from backends.errors import BadInput, Cancelled, JobFailed
from shoehorn._answers import Phase, Plan, Result
from shoehorn._session import Memory, Session, plan, run

__all__ = [
    "BadInput",
    "Cancelled",
    "JobFailed",
    "Memory",
    "Phase",
    "Plan",
    "Progress",
    "Result",
    "Session",
    "plan",
    "run",
]
