"""Seeded damage to bytes and to JSON. SHOEHORN_FUZZ=500 makes the tests that use it 500 times as long."""

import copy
import os
import random

from backends.errors import BadInput

ODD_VALUES = (
    None, True, False, 0, 1, -1, 2, 3, 17, 0.5, 1e-300, 1e300, 2**31, 2**64, 10**400, float("inf"), float("nan"),
    "", " ", "1", "a\0b", "\ud83d", "雨", ".", "~x", "a/b", "x" * 300, "{",
    [], [[]], [0], [-1, -1], ["a"], {}, {"": {}},
)  # fmt: skip


def attempts(count):
    return map(random.Random, range(count * int(os.environ.get("SHOEHORN_FUZZ", "1"))))


def damaged_bytes(chance, whole, reach=600):
    """Headers lie at either end, so the damage does."""
    data = bytearray(whole)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(min(reach, len(data)))
        at = chance.choice([at, at, len(data) - 1 - at // 3])
        byte = bytes([chance.choice([0, 255, chance.randrange(256), chance.choice(b'019-,"[]{}.e\n')])])
        data[at : at + 1] = chance.choice([byte] * 5 + [b"", byte * 2])
    return bytes(data)


def damaged_json(chance, whole, names=()):
    """Changes, drops or respells a value at any depth, or adds one under one of `names`."""
    value = copy.deepcopy(whole)
    for _ in range(chance.randint(1, 2)):
        holder, key = chance.choice(list(_places(value)))
        odd, action = copy.deepcopy(chance.choice(ODD_VALUES)), chance.random()
        if action < 0.1 and len(holder) > 1:
            del holder[key]
        elif action < 0.2 and isinstance(holder, dict):
            holder[f" {key.upper()}"] = holder.pop(key)
        elif action < 0.6 and names:
            value[chance.choice(names)] = odd
        else:
            holder[key] = odd
    return value


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)) if isinstance(holder, list) else ():
        yield holder, key
        yield from _places(holder[key])


def check_read_or_refused(count, attempt):
    """`attempt` takes a source of chance. Some attempts must pass and some be refused, or little was tested."""
    outcomes, crashes = set(), {}
    for seed, chance in enumerate(attempts(count)):
        try:
            attempt(chance)
            outcomes.add("read")
        except BadInput:
            outcomes.add("refused")
        except Exception as error:
            error.add_note(f"Seed {seed}")
            crashes.setdefault((type(error), str(error)[:20]), error)
    if crashes:
        raise ExceptionGroup("Damaged input crashed its reader", list(crashes.values()))
    assert outcomes == {"read", "refused"}
