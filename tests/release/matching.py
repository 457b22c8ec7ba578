"""Comparisons that let a later version add things."""


def lacking(now, released, where=""):
    """The keys of the release's JSON that today's lacks, at any depth."""
    if not isinstance(released, dict):
        return []
    if not isinstance(now, dict):
        return [where]
    missing = [f"{where}.{key}" for key in released if key not in now]
    return missing + [
        name for key in released if key in now for name in lacking(now[key], released[key], f"{where}.{key}")
    ]


def released_part(now, released):
    """Today's JSON without the keys that the release's lacks, at any depth."""
    if isinstance(now, dict) and isinstance(released, dict):
        return {key: released_part(now[key], released[key]) for key in released if key in now}
    if isinstance(now, list) and isinstance(released, list) and len(now) == len(released):
        return [released_part(*pair) for pair in zip(now, released, strict=True)]
    return now


def phases_by_name(plan):
    return {phase["name"]: phase for phase in plan["phases"]}
