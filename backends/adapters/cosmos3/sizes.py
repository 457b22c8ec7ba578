"""The sizes that Cosmos 3 was trained on."""

Size = tuple[int, int]

ASPECT_RATIOS = ("16,9", "4,3", "1,1")
SIZES: dict[str, tuple[Size, Size, Size]] = {
    "768": ((1360, 768), (1184, 880), (1024, 1024)),
    "720": ((1280, 720), (1104, 832), (960, 960)),
    "704": ((1280, 704), (1088, 832), (960, 960)),
    "480": ((832, 480), (736, 544), (640, 640)),
    "256": ((320, 192), (320, 256), (256, 256)),
}
"""For each of NVIDIA's classes, a size for each of `ASPECT_RATIOS`. Each may also stand upright."""
VIDEO_SIZES = {name: SIZES[name] for name in ("720", "480", "256")}


def sizes_by_ratio(resolution: str) -> dict[str, Size]:
    """Wide and upright, by NVIDIA's names for them, such as "9,16"."""
    wide = dict(zip(ASPECT_RATIOS, SIZES[resolution], strict=True))
    return wide | {",".join(name.split(",")[::-1]): (height, width) for name, (width, height) in wide.items()}


def nearest_ratio(width: int, height: int) -> str:
    """Of the five that a caption may name."""

    def distance(name: str) -> float:
        across, down = map(int, name.split(","))
        return abs(across / down - width / height)

    return min(("1,1", "4,3", "3,4", "16,9", "9,16"), key=distance)
