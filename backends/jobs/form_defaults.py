"""What the page's forms start from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class FormDefaults:
    """Plain request fields. A form shows those that it has a control for, and sends them all, under what is typed."""

    tabs: Mapping[str, Mapping[str, Any]]
    """For "video", "transfer" and "music": the model to preselect, and fields that hold for that model alone."""
    models: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Fields for a model whenever it is chosen. They beat its tab's."""
    preselected: Mapping[str, str] = field(default_factory=dict)
    """By tab, a model to open with in place of the tab's own."""

    def model(self, tab: str) -> str | None:
        return self.preselected.get(tab) or self.tabs.get(tab, {}).get("model")

    def fields(self, tab: str, model: str) -> dict[str, Any]:
        own = self.tabs.get(tab, {})
        return {**(own if own.get("model") == model else {}), **self.models.get(model, {})}
