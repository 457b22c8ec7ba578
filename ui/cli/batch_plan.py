"""A batch's forecast in words."""

from collections import Counter
from collections.abc import Iterator

from backends.jobs.batch.forecast import Forecast
from backends.jobs.batch.items import summarized
from backends.units import duration_range, size_text


def forecast_text(forecast: Forecast) -> str:
    """The totals, then each reason for a refusal with every item that it holds for."""
    counts = forecast.counts
    facts = forecast.to_json()
    lines = [f"{counts['planned']:,} to run, {counts['skipped']:,} done before, {counts['refused']:,} refused."]
    if facts["seconds"]:
        disk = size_text(forecast.total("output_bytes"))
        lines += [
            f"Time: roughly {duration_range(*forecast.seconds_range)} on one device ({forecast.device}).",
            f"Memory: at most {facts['peak_vram_gib']:.1f} GiB of VRAM and {facts['peak_ram_gib']:.1f} GiB of RAM.",
            f"Disk: about {disk} of outputs, with {size_text(forecast.free_bytes)} free.",
        ]
    if forecast.downloads:
        lines.append(f"Downloads {size_text(forecast.download_bytes) if forecast.download_bytes else 'weights'} first.")
    lines += (f"warning: {warning}" for warning in summarized(forecast.warnings))
    return "\n".join([*lines, *_refusals(forecast)])


def _refusals(forecast: Forecast) -> Iterator[str]:
    """A clip or a line stands for its items where one reason holds for them all."""
    counts = Counter(item.origin for item, _ in forecast.items)
    refused: dict[str, dict[str, list[str]]] = {}
    for item, outlook in forecast.items:
        if outlook.error:
            refused.setdefault(outlook.error, {}).setdefault(item.origin, []).append(item.name)
    for error, by_origin in refused.items():
        yield f"\nRefused: {error}"
        for origin, names in by_origin.items():
            is_whole = len(names) == counts[origin] > 1
            yield f"  {origin}: {len(names):,} items" if is_whole else f"  {origin}: {', '.join(names)}"
