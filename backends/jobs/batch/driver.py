"""Hands a batch's items to its workers, and records what becomes of each."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress

from backends.jobs.batch.contact_sheet import captions_of, worst_of, write_contact_sheet
from backends.jobs.batch.execution import Assignment
from backends.jobs.batch.items import Item, summarized
from backends.jobs.batch.manifest import Manifest
from backends.jobs.batch.ray_workers import ray_workers
from backends.jobs.batch.workers import Worker, WorkerLost, WorkerUnavailable, local_workers
from backends.jobs.output_folder import holding
from backends.jobs.queue.database import MAX_CRASHES
from backends.jobs.sources import Sources

Say = Callable[[str], object]


def run_batch(items: Sequence[Item], assignment: Assignment, say: Say, ray_address: str | None = None) -> Counter[str]:
    """Returns how many items were "done", "skipped", "refused" and "failed"."""
    out = assignment.out
    assignment.home.require_writable()
    with holding(out), ExitStack() as stack:
        manifest = Manifest(out)
        manifest.create()
        items = manifest.placed(items)
        for notice in summarized(notice for item in items for notice in item.notices):
            say(f"warning: {notice}")
        driver = Driver(manifest, items, say)
        if driver.waiting and ray_address is None:
            driver.run(local_workers(assignment))
        elif driver.waiting:
            driver.run(stack.enter_context(ray_workers(assignment, ray_address or "", say)))
        if worst := worst_of(manifest.entries[item.key] for item in items):
            heading = f"These kept their source's structure worst, and are shown in {write_contact_sheet(out, worst)}:"
            say("\n  ".join([heading, *captions_of(worst)]))
    return driver.outcomes


class Driver:
    """Items that are refused or done are dealt with at once. The others wait for `run`."""

    def __init__(self, manifest: Manifest, items: Sequence[Item], say: Say) -> None:
        self._manifest = manifest
        self._say = say
        self._total = len(items)
        self._lock = threading.RLock()
        self._stopping = threading.Event()
        self._prepared: set[str] = set()
        self._losses = Counter[str]()
        self.outcomes = Counter[str]()
        self.waiting: dict[str, Item] = {}
        for item in items:
            if item.problem:
                self._finish(item, "refused", error=item.problem, seconds=0)
            elif manifest.is_done(item):
                self.outcomes["skipped"] += 1
            else:
                self.waiting[item.key] = item
        changed = Counter(filter(None, map(manifest.changed_source, self.waiting.values())))
        for name, count in changed.items():
            say(f"{name} has changed since {count} of the items finished, so they run again.")

    def run(self, workers: Sequence[Worker]) -> None:
        """Until every item has ended, or no worker is left."""
        workers = workers[: len(self.waiting)]
        for worker in workers:
            worker.start()
        with ThreadPoolExecutor(len(workers)) as pool:
            try:
                serving = [pool.submit(self._serve, worker) for worker in workers]
                # Windows sees Ctrl+C only between waits.
                while (ended := wait(serving, 0.5, "FIRST_EXCEPTION")).not_done:
                    if any(each.exception() for each in ended.done):
                        break
            finally:
                with self._lock:
                    self._stopping.set()
                for worker in workers:
                    worker.stop()
        for each in serving:
            each.result()
        for item in self.waiting.values():
            self._finish(item, "failed", error="No worker was left to run it.", seconds=0)

    def _serve(self, worker: Worker) -> None:
        """While an item runs, one more is prepared. It is not claimed, so a worker that is free sooner may take it."""
        ahead: Item | None = None
        preparing: Future[None] | None = None
        with ThreadPoolExecutor(1) as helper:
            while item := self._claim(ahead):
                if preparing and item is ahead:
                    preparing.result()
                if ahead := self._next_to_prepare():
                    preparing = helper.submit(_prepare, worker, ahead)
                try:
                    is_fit = self._run(worker, item)
                except WorkerUnavailable as error:
                    self._put_back(item, f"{worker.name} is gone ({error}), so the others take its share.")
                    break
                with self._lock:
                    if not (is_fit or self._stopping.is_set()):
                        worker.stop()
                        worker.start()
            with self._lock:
                worker.stop()  # Frees its card while the other workers finish.

    def _claim(self, preferred: Item | None) -> Item | None:
        with self._lock:
            if self._stopping.is_set() or not self.waiting:
                return None
            return self.waiting.pop(preferred.key if preferred and preferred.key in self.waiting else self._first_key())

    def _first_key(self) -> str:
        return next((key for key in self.waiting if key not in self._prepared), next(iter(self.waiting)))

    def _next_to_prepare(self) -> Item | None:
        with self._lock:
            if not self.waiting or (key := self._first_key()) in self._prepared:
                return None
            self._prepared.add(key)
            return self.waiting[key]

    def _run(self, worker: Worker, item: Item) -> bool:
        """Returns whether the worker is fit to go on."""
        start = time.monotonic()
        try:
            outcome = worker.call("run", item)
        except WorkerUnavailable:
            raise
        except WorkerLost as error:
            if self._stopping.is_set():
                return False
            self._losses[item.key] += 1
            if self._losses[item.key] < MAX_CRASHES:
                self._put_back(item, f"{worker.name} was lost ({error}). The item goes on from its last saved step.")
                return False
            outcome = {
                "status": "failed",
                "error": f"Its worker was lost {MAX_CRASHES} times ({error}).",
                "is_unfit": True,
            }
        is_unfit = outcome.pop("is_unfit", False)  # An unknown error may have broken the GPU's context.
        if "sources" in outcome:  # Stamped here, since another machine's copies may have other dates.
            outcome["sources"] = Sources.of(outcome["sources"]).stamps
        self._finish(item, **outcome, seconds=round(time.monotonic() - start, 3), worker=worker.name)
        return not is_unfit

    def _put_back(self, item: Item, why: str) -> None:
        with self._lock:
            self._say(f"{item.name}: {why}")
            self.waiting = {item.key: item} | self.waiting

    def _finish(self, item: Item, status: str, **facts: object) -> None:
        self._manifest.record(item, status, **facts)
        with self._lock:
            self.outcomes[status] += 1
            why = f" ({item.origin}): {facts['error']}" if "error" in facts else ""
            self._say(f"[{self.outcomes.total()}/{self._total}] {item.name} {status}{why}")


def _prepare(worker: Worker, item: Item) -> None:
    with suppress(WorkerLost):  # The running item finds that out too.
        worker.call("prepare", item)
