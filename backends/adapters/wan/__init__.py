"""Wan 2.2: text or images to an image or a video."""

from backends.adapters.contract import Adapter
from backends.adapters.wan.request import WanRequest
from backends.adapters.wan.settings import form_defaults
from backends.adapters.wan.task import prepare
from backends.adapters.wan.variants import VARIANTS

ADAPTER = Adapter({name: variant.label for name, variant in VARIANTS.items()}, WanRequest, prepare, form_defaults)
