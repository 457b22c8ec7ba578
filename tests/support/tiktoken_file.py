"""A tokenizer file of the real length, for tests and benchmarks."""

import base64


def write_tokenizer(path):
    """Every byte, and enough pieces that no text here makes to fill the real vocabulary."""
    pieces = [bytes([byte]) for byte in range(256)] + [b"~%x" % rank for rank in range(256, 151643)]
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces)))
