"""Our Triton kernels compile for each generation of GeForce and fit its shared memory. No card is needed."""

import ast
import json
import os
import subprocess
import sys

import pytest

from tests.support.kernels import require_triton
from tests.support.processes import ROOT

SHARED_BYTES = {75: 64 * 1024, 86: 99 * 1024, 89: 99 * 1024, 120: 99 * 1024}
"""For one block of threads, by compute capability: RTX 20, 30, 40 and 50."""
NOT_FOR_GEFORCE = {"through_descriptors"}
NOT_FOR_TURING = {"quantize_rows", "through_pointers", "quantize_block", "attend", "attend_sparsely", "conv3x3"}


def launched_kernels():
    """The name in every `launch(module.name, ...)`, or `kernel = module.name`, of a Triton module."""
    trees = (ast.parse(path.read_bytes()) for path in (ROOT / "backends/engine/kernels").rglob("*.py"))
    attributes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {node.attr for node in attributes if getattr(node.value, "id", "").startswith("triton_")}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_that_a_card_may_use_compiles_and_fits(capability, tmp_path):
    require_triton()
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.compile_for_card", str(capability)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    expected = launched_kernels() - NOT_FOR_GEFORCE - (NOT_FOR_TURING if capability == 75 else set())
    assert {name for name, _ in compiled} == expected
    assert [name for name, shared in compiled if shared > SHARED_BYTES[capability]] == []
