"""Weight files, described from their headers. Only `quantize` and `host` import torch."""
