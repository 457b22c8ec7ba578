"""What the page's forms start from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class FormDefaults:
    """Plain request fields. A form shows them in grey, and sends them under what is typed."""

    tabs: Mapping[str, Mapping[str, Any]]
    """For "video", "transfer" and "music": the model to preselect, and fields that hold for that model alone."""
    models: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Fields for a model whenever it is chosen. They beat its tab's."""
    preselected: Mapping[str, str] = field(default_factory=dict)
    """By tab, a model to open with in place of the tab's own."""

    def model(self, tab: str) -> str | None:
        """The one that a tab opens with."""
        return self.preselected.get(tab) or self.tabs.get(tab, {}).get("model")

    def fields(self, tab: str, model: str) -> dict[str, Any]:
        """What a tab's form holds for a model until the user changes it."""
        own = self.tabs.get(tab, {})
        return {**(own if own.get("model") == model else {}), **self.models.get(model, {})}
