"""A whole job as a program would ask for it: `python app.py`, and the API client of the manual.

python -m benchmarks.whole_job.through_api FOLDER [--job JOB] [--speed SPEED] [--port PORT]

FOLDER is as for `benchmarks.whole_job`.
"""

import argparse
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gradio_client import Client

from benchmarks.measure import recorded
from benchmarks.predictions.cases import WHOLE_JOBS
from benchmarks.predictions.files import request_fields, write_weights

APP = Path(__file__).parents[2] / "app.py"


@contextmanager
def serving(folder: Path, port: int) -> Iterator[Client]:
    """Relative paths in a request are within `folder`."""
    environment = os.environ | {"SHOEHORN_HOME": str(folder / "home-api"), "SHOEHORN_NO_SETUP": "1"}
    command = [sys.executable, str(APP), "--port", str(port), "--no-browser"]
    with subprocess.Popen(command, cwd=folder, env=environment) as server:
        try:
            while server.poll() is None and not _is_listening(port):
                time.sleep(0.2)
            yield Client(f"http://127.0.0.1:{port}/", verbose=False)
        finally:
            server.terminate()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def submit_and_fetch(client: Client, request: dict[str, Any]) -> dict[str, Any]:
    job = client.predict(request, {"preset": "8gb"}, api_name="/submit")
    while client.predict(job, api_name="/status")["status"] in ("queued", "running"):
        time.sleep(0.5)
    result, files = client.predict(job, api_name="/result")
    plan = result["plan"]
    row = {"files": len(files), "loras": len(result["request"].get("loras", ())), "torch_gib": result["peak_vram_gib"]}
    row |= {name: plan[name] for name in ("budget_gib", "kernels", "products", "attention")}
    row["gib_and_planned"] = {
        phase["name"]: (result["phase_peak_vram_gib"].get(phase["name"]), phase["peak_vram_gib"])
        for phase in plan["phases"]
    }
    return row | {"planned_seconds": plan["seconds"], "phases": result["seconds"], "warnings": result["warnings"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--job", default="a14b", choices=["a14b", "5b", "song"], help="the others need the guardrail")
    parser.add_argument("--speed", default="fastest")
    parser.add_argument("--port", type=int, default=7861)
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    case = WHOLE_JOBS[arguments.job]
    write_weights(folder, [case.model])
    with serving(folder, arguments.port) as client, recorded(job=arguments.job, speed=arguments.speed) as row:
        row |= submit_and_fetch(client, request_fields(case, folder, 1) | {"speed": arguments.speed})


if __name__ == "__main__":
    main()
