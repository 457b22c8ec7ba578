"""A tab's form at one moment: its model, the values in grey, and the request that it asks for."""

from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any

from backends.adapters import adapter_for
from backends.adapters.description import Description, described
from backends.adapters.request import SPEEDS
from backends.adapters.video.request import MAX_FRAMES
from backends.errors import BadInput
from backends.jobs.planning import overlaid
from backends.jobs.queue.studio import Studio
from backends.media.footage import Footage, open_footage
from backends.store.user_presets import NO_PRESET
from ui.web.forms import sizing
from ui.web.forms.offers import all_fields, form_fields, offer_for, offers_of
from ui.web.forms.state import Draft, Json, Settings, positive_number
from ui.web.forms.values import applied, cleaned

SIDES = ("width", "height")
TEXT_WIDGETS = ("text", "line")


class Form:
    """Layers, each beating the one before: the recipe, the offer, the preset, shape and seconds, what is typed."""

    def __init__(self, studio: Studio, draft: Draft, settings: Settings) -> None:
        self.studio = studio
        self.draft = draft
        self.settings = settings
        preset = studio.presets.get(NO_PRESET)
        with suppress(BadInput):  # The verdict says what is wrong with it.
            preset = studio.presets.get(settings.preset)
        self._defaults = studio.form_defaults(preset, settings.device(studio))
        tab = draft.tab
        self.offer = offer_for(tab, draft.model) or offer_for(tab, self._defaults.model(tab)) or offers_of(tab)[0]
        self.model = self.offer.model
        self.adapter = adapter_for(self.model)
        self.descriptions = form_fields(tab, self.model)
        self.typed = cleaned(self.descriptions, draft.fields)
        self.is_still = self.offer.makes_images and (draft.is_still or self.typed.get("frames") == 1)

    def field(self, path: str) -> Description | None:
        """None if the form has no such field."""
        return next(reversed(described(self.descriptions, path)), None)

    @cached_property
    def speeds(self) -> dict[str, str]:
        """The model's, with their labels."""
        [field] = described(all_fields(self.model), "speed")
        return {"exact": SPEEDS["exact"]} if field.widget == "hidden" else dict(field.choices)

    @property
    def speed(self) -> str:
        """The panel's, or else the model's fastest."""
        return self.settings.speed if self.settings.speed in self.speeds else list(self.speeds)[-1]

    @property
    def takes_seed(self) -> bool:
        """Whether another seed gives another result."""
        field = self.field("seed")
        return field is not None and field.widget != "hidden"

    @cached_property
    def preset_fields(self) -> Json:
        """What is sent for a field that the user has not set, before shape and seconds."""
        own = cleaned(self.descriptions, self._defaults.fields(self.draft.tab, self.model))
        fields: Json = overlaid(dict(self.offer.start), own)
        if "recipe" not in fields and (recipe := self._borrowed_recipe()):
            fields["recipe"] = recipe
        if self.typed.get("recipe", fields.get("recipe")) != fields.get("recipe") and not self.studio.demo:
            fields.pop("steps", None)  # Four steps suit one recipe only.
        if fields.get("frames") == 1 or not self.offer.sizes:  # "Image" stands for the one, and a source has its own.
            fields.pop("frames", None)
        if "resolution" in self.typed:
            fields = _without(fields, SIDES)
        if "checkpoint" in self.typed:  # The demo turns it off for its own random weights alone.
            fields.pop("guardrail", None)
        if self.field("guardrail") and (answer := self.studio.preferences.get("guardrail")) is not None:
            fields.setdefault("guardrail", answer)
        return fields

    @cached_property
    def recipe_fields(self) -> Json:
        """What the model itself puts in for a field that is left out, as far as is known without a plan."""
        field = self.field("recipe")
        recipe = self.typed.get("recipe") or self.preset_fields.get("recipe") or (field.default if field else None)
        if self.adapter.defaults is None or field is None or recipe not in field.choices:
            return {}
        values = self.adapter.defaults(self.model, str(recipe), self.is_still)
        return {name: value for name, value in values.items() if value is not None}

    @cached_property
    def usual_size(self) -> tuple[int, int] | None:
        """The chosen size, or else the preset's, whatever the shape."""
        known = self.recipe_fields | self.preset_fields
        own = (known["width"], known["height"]) if known.keys() >= set(SIDES) else None
        return self.offer.sizes.get(self.draft.size) or own or next(iter(self.offer.sizes.values()), None)

    @cached_property
    def source_size(self) -> tuple[int, int] | None:
        """Of the picture or the clip that the job starts from."""
        source = self._footage("image") or self._footage("video")
        return source.size if source else None

    @cached_property
    def settled(self) -> Collection[str]:
        """The sides or the length, where other fields decide them."""
        return self.offer.settled(self._in_force)

    @property
    def shape(self) -> str:
        """The one in force. Empty where none of the choices describes the size."""
        if self.draft.shape in sizing.SHAPES:
            return self.draft.shape
        if self.source_size:
            return sizing.ITS_OWN
        return sizing.shape_of(self.usual_size) if self.usual_size else ""

    @cached_property
    def fps(self) -> float | None:
        """The rate at which seconds become frames."""
        fps = (self.preset_fields | self.typed).get("fps")
        if fps is None and (usual := self.recipe_fields.get("fps")):
            video = self._footage("video")
            fps = self.offer.rate(self._in_force, video and video.timed_by_its_tag(), usual)
        return fps if isinstance(fps, int | float) and fps > 0 else None

    @cached_property
    def usual(self) -> Json:
        """All that is sent under what the user typed."""
        fields = dict(self.preset_fields)
        if self.offer.sizes:
            fields = _without(fields, SIDES) | self._sides()
            if (seconds := self._seconds()) and self.fps:
                fields["frames"] = sizing.frames_for(seconds, self.fps)
        return _without(fields, self.settled)

    @cached_property
    def values(self) -> Json:
        """Every layer, with the fields that do not apply still in it."""
        nested = {each.name: each.default for each in self.descriptions if isinstance(each.default, dict)}
        under = {name: default for name, default in nested.items() if name in self.typed}
        values: Json = overlaid(overlaid(under, self.usual), self.typed) | self._fixed
        return values | ({"frames": 1} if self.is_still else {})

    def request(self) -> Json:
        """Its fields, for `Studio.parse`."""
        if self.offer.sizes and not self.is_still:
            positive_number(self.draft.seconds, "Seconds", "seconds", sizing.MAX_SECONDS)
            if self.fps and "frames" not in self.typed and self.usual.get("frames", 0) > MAX_FRAMES:
                most = int(MAX_FRAMES / self.fps)
                raise BadInput(f"One clip can be at most {most} seconds long. Ask for fewer.", field="seconds")
        required = {each.name: "" for each in self.descriptions if each.is_required and each.widget in TEXT_WIDGETS}
        fields = applied(all_fields(self.model), self.values, {})
        return required | fields | self._fixed | ({"frames": 1} if self.is_still else {})

    def lacking(self) -> list[Description]:
        """The fields that the user has yet to fill."""
        needs = ((need,) if isinstance(need, str) else need for need in self.offer.needs)
        fields = (self.field(names[0]) for names in needs if not any(map(self._has, names)))
        return [field for field in fields if field]

    def _has(self, name: str) -> bool:
        """In a film, every shot may have its own text, and the first its picture."""
        field = self.field(name)
        shots = self.typed.get("shots")
        shots = shots if isinstance(shots, list) and shots else [{}]
        asked = shots if field and field.widget in TEXT_WIDGETS else shots[:1]
        return bool((self.usual | self.typed).get(name)) or all(shot.get(name) for shot in asked)

    @property
    def _fixed(self) -> Json:
        return {"model": self.model, "speed": self.speed}

    @cached_property
    def _in_force(self) -> Json:
        """What is typed, and applies."""
        return applied(self.descriptions, self.typed | {"frames": 1 if self.is_still else None}, self._fixed)

    def _footage(self, name: str) -> Footage | None:
        if isinstance(path := self._in_force.get(name), str):
            with suppress(BadInput):  # The verdict names a file that cannot be read.
                return open_footage(self.studio.locate(path), name)
        return None

    def _seconds(self) -> float | None:
        try:
            return positive_number(self.draft.seconds, "Seconds", "seconds", sizing.MAX_SECONDS)
        except BadInput:  # `request` refuses it.
            return None

    def _sides(self) -> Json:
        """Left out, they follow the source."""
        size = self.usual_size
        is_chosen = self.draft.size in self.offer.sizes or self.draft.shape in sizing.SHAPES
        follows_clip = "video" in self.typed and not is_chosen and not self.studio.demo
        if size is None or (self.source_size and (follows_clip or self.typed.keys() & SIDES)):
            return {}
        if self.shape == sizing.ITS_OWN and self.source_size:
            size = sizing.reshaped(size, self.source_size[0] / self.source_size[1])
        elif self.shape:
            size = sizing.reshaped(size, sizing.SHAPES[self.shape])
        return dict(zip(SIDES, size, strict=True))

    def _borrowed_recipe(self) -> str | None:
        """The preset's few steps carry over to any model that has LoRAs for them."""
        recipe = self._defaults.tabs.get(self.adapter.tab, {}).get("recipe")
        field = self.field("recipe")
        if not (self.adapter.defaults and field and recipe in field.choices):
            return None
        return str(recipe) if f"{recipe}_loras" in self.adapter.defaults(self.model, str(recipe), False) else None


def _without(fields: Json, names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}
