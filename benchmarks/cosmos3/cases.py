"""The jobs that both contenders run. The benchmark's tokenizer makes one token of each character."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

PROMPT = "A red robot walks down a wet street at night, lit by shop windows. "
TEMPLATE_TOKENS = 200
"""About what the system line and the sentences on size and length add."""
NVIDIAS_TOKENS = (2100, 2800)
"""Of its example prompts and its negative prompt."""


@dataclass(frozen=True)
class Case:
    width: int
    height: int
    frames: int
    steps: int
    guidance: float
    budget_gib: float
    tokens: tuple[int, int] | None = None
    speed: str = "exact"
    mode: Literal["clip", "controls", "actions", "edge"] = "clip"
    ram_budget_gib: float | None = None

    @property
    def label(self) -> str:
        name = f"{self.width}x{self.height}x{self.frames}" if self.mode == "clip" else self.mode
        return name if self.speed == "exact" else f"{name}-{self.speed}"

    @property
    def weights(self) -> str:
        """The name of its checkpoint's folder."""
        return "edge" if self.mode == "edge" else "nf4"

    def request(self, root: Path) -> dict[str, Any]:
        """Any footage is written under `root`."""
        prompts = [(PROMPT * 50)[: count - TEMPLATE_TOKENS] for count in self.tokens] if self.tokens else [PROMPT, ""]
        fields = {name: getattr(self, name) for name in ("width", "height", "frames", "steps", "guidance")}
        fields |= {"model": "cosmos3-edge" if self.mode == "edge" else "cosmos3-nano", "recipe": "diffusers"}
        fields |= {"prompt": prompts[0], "negative_prompt": prompts[1], "seed": 1, "format": "png"}
        if self.mode == "controls":
            fields |= {"video": self._footage(root, self.frames), "controls": {"edge": {}}, "control_guidance": 1.5}
            fields |= {"chunk_frames": self.frames, "fps": 30, "export_controls": False}
        if self.mode == "actions":
            actions = {
                "mode": "policy",
                "domain": "bridge_orig_lerobot",
                "resolution": 480 if self.height > 256 else 256,
            }
            fields |= {"video": self._footage(root, 1), "actions": actions, "fps": 5}
        return fields

    def _footage(self, root: Path, count: int) -> str:
        """Coloured squares that slide."""
        folder = root / f"footage-{self.mode}"
        if not folder.exists():
            folder.mkdir()
            cells = np.random.default_rng(0).integers(0, 256, (self.height // 16, self.width // 16, 3), np.uint8)
            picture = cells.repeat(16, axis=0).repeat(16, axis=1)
            for index in range(count):
                Image.fromarray(np.roll(picture, 2 * index, axis=1)).save(folder / f"{index}.png", compress_level=1)
        return str(folder)


SMALL = Case(512, 512, 9, steps=20, guidance=4, budget_gib=5)
MEDIUM = Case(832, 480, 121, steps=4, guidance=6, budget_gib=6)
QUICK = tuple(replace(MEDIUM, budget_gib=7, speed=speed) for speed in ("fast", "fastest"))
"""Their steps are too few for any pass to be skipped."""
LARGE = Case(1280, 720, 189, steps=4, guidance=6, budget_gib=7, tokens=NVIDIAS_TOKENS)
DRAFT = replace(LARGE, steps=2, speed="draft-forced")
WORLD_MODEL = (
    Case(640, 480, 17, steps=30, guidance=1, budget_gib=7, mode="actions", ram_budget_gib=6),
    Case(1280, 720, 121, steps=2, guidance=3, budget_gib=7, tokens=NVIDIAS_TOKENS, mode="controls", ram_budget_gib=6),
    Case(832, 480, 121, steps=4, guidance=5, budget_gib=4, tokens=NVIDIAS_TOKENS, mode="edge"),
)
