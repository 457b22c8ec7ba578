"""A stand-in for NVML, with an 8 GiB card that a desktop uses and an idle 24 GiB one."""

from types import SimpleNamespace

import pynvml

from backends.engine.devices import survey
from backends.units import GIB

CARDS = (
    SimpleNamespace(name="RTX <0>", uuid="GPU-abc-1", total=8 * GIB, free=int(5.5 * GIB)),
    SimpleNamespace(name="RTX <1>", uuid="GPU-def-2", total=24 * GIB, free=24 * GIB),
)


def failing(code):
    def fail(*_):
        raise pynvml.NVMLError(code)

    return fail


def imitate(monkeypatch, cards=CARDS):
    def by_uuid(uuid):
        return next((card for card in cards if card.uuid == uuid), None) or failing(pynvml.NVML_ERROR_NOT_FOUND)()

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(survey, "_nvml_starts", lambda: True)
    monkeypatch.setattr(survey, "installed_build", lambda: "cu130")
    for name, answer in {
        "Count": lambda: len(cards),
        "HandleByIndex": cards.__getitem__,
        "HandleByUUID": by_uuid,
        "UUID": lambda card: card.uuid,
        "Name": lambda card: card.name,
        "MemoryInfo": lambda card: card,
        "UtilizationRates": lambda card: SimpleNamespace(gpu=97),
        "Temperature": failing(pynvml.NVML_ERROR_NOT_SUPPORTED),
        "CudaComputeCapability": lambda card: (7, 5),
    }.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", answer)
