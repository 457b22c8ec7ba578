"""The models that each tab lists, and the fields that it has for them."""

from collections.abc import Collection
from dataclasses import replace
from functools import cache

from backends.adapters import ADAPTERS, adapter_for
from backends.adapters.description import Description, describe
from backends.adapters.offer import Offer

Descriptions = tuple[Description, ...]
SET_ELSEWHERE = ("model", "speed")
"""The list of models and the panel set these."""


@cache
def offers_of(tab: str) -> tuple[Offer, ...]:
    """A tab's own families come first."""
    offers: list[Offer] = []
    for adapter in sorted(ADAPTERS, key=lambda adapter: adapter.tab != tab):
        offers += adapter.offers or [Offer(adapter.tab, model, "", needs=()) for model in adapter.models]
    return tuple(offer for offer in offers if offer.tab == tab)


def offer_for(tab: str, model: str | None) -> Offer | None:
    """None if the tab does not list that model."""
    return next((offer for offer in offers_of(tab) if offer.model == model), None)


@cache
def all_fields(model: str) -> Descriptions:
    """Those of the model's request."""
    return describe(adapter_for(model).request_type)


@cache
def form_fields(tab: str, model: str) -> Descriptions:
    """Those that the tab's form has for the model."""
    offer = offer_for(tab, model)
    return _without(all_fields(model), {*SET_ELSEWHERE, *(offer.leaves_out if offer else ())})


def _without(descriptions: Descriptions, paths: Collection[str], prefix: str = "") -> Descriptions:
    kept = []
    for each in descriptions:
        path = prefix + each.name
        choices = {value: label for value, label in each.choices.items() if f"{path}={value}" not in paths}
        if path not in paths:
            kept.append(replace(each, choices=choices, children=_without(each.children, paths, f"{path}.")))
    return tuple(kept)
