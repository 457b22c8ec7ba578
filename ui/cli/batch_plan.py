"""A batch's forecast in words."""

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
            f"Time: roughly {duration_range(*forecast.seconds_range)} on one {forecast.device}.",
            f"Memory: at most {facts['peak_vram_gib']:.1f} GiB of VRAM and {facts['peak_ram_gib']:.1f} GiB of RAM.",
            f"Disk: about {disk} of outputs, with {size_text(forecast.free_bytes)} free.",
        ]
    if forecast.downloads:
        lines.append(f"Downloads {size_text(forecast.download_bytes) if forecast.download_bytes else 'weights'} first.")
    lines += (f"warning: {warning}" for warning in summarized(forecast.warnings))
    refused: dict[str, list[str]] = {}
    for item, outlook in forecast.items:
        if outlook.error:
            refused.setdefault(outlook.error, []).append(f"  {item.name} ({item.origin})")
    for error, names in refused.items():
        lines += ["", f"Refused: {error}", *names]
    return "\n".join(lines)
