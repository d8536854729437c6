import sys

from gpuflow.cluster.numbering import KEYS_REMEMBERED, AttemptNumbers


def test_recent_keys_are_counted_and_no_key_is_kept():
    numbers, key = AttemptNumbers(), "-".join(["again", "and", "again"])
    references = sys.getrefcount(key)
    for expected in (1, 2, 3):
        assert numbers.next(key) == expected
        assert {numbers.next(f"{expected}-{other}") for other in range(KEYS_REMEMBERED - 1)} == {1}
    assert sys.getrefcount(key) == references
