"""Work on a stream of items with several threads."""

import itertools
import threading

import pytest

from backends.threads import mapped


def test_results_keep_their_order_when_a_later_one_ends_first():
    second_is_done = threading.Event()

    def work(number):
        if number == 0:
            assert second_is_done.wait(30)
        second_is_done.set()
        return -number

    assert list(mapped(work, range(9), threads=2)) == [-number for number in range(9)]


def test_an_endless_stream_is_read_only_a_little_ahead_and_its_threads_end_with_it():
    before, numbers = set(threading.enumerate()), itertools.count()
    results = mapped(str, numbers, threads=2, ahead=5)
    assert next(results) == "0"
    del results
    assert next(numbers) == 6
    assert set(threading.enumerate()) <= before


def test_an_error_comes_at_its_items_turn():
    results = mapped(lambda number: 1 / number, [1, 0, 2])
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)
