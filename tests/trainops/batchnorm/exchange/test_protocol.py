"""The protocol of csrc/batchnorm/peers.cuh on one channel, in every order of events.

Stores arrive late and in any order, but for those to one address. A message arrives word by word.
"""

from dataclasses import dataclass, replace
from itertools import product

import pytest


@dataclass(frozen=True)
class Protocol:
    ranks: int
    words: int
    sets: int = 2
    epochs: int = 4  # after which the flag wraps; the kernels have 256, also a multiple of 4
    flagged: tuple | None = None  # the words that carry the flag, if not all


def first_fault(protocol):
    """Each word holds the number of its exchange, of which a reader sees only the flag."""
    p, last = protocol, 2 * protocol.epochs + 1
    pairs = [(a, b) for a, b in product(range(p.ranks), repeat=2) if a != b]
    places = [(*pair, s, w) for pair in pairs for s in range(p.sets) for w in range(p.words)]
    index = {place: i for i, place in enumerate(places)}

    def changed(values, at, value):
        return (*values[:at], value, *values[at + 1 :])

    def steps(ranks, memory):
        """A rank is (its exchange, the words that it awaits), and a place its value and queue."""
        for at, queue in enumerate(memory):
            if len(queue) > 1:
                yield ranks, changed(memory, at, queue[1:])
        for rank, (number, awaited) in enumerate(ranks):
            others = [(r, w) for r in range(p.ranks) if r != rank for w in range(p.words)]
            if not awaited and number < last:
                sent = list(memory)
                for peer, word in others:
                    sent[index[peer, rank, (number + 1) % p.sets, word]] += (number + 1,)
                yield changed(ranks, rank, (number + 1, frozenset(others))), tuple(sent)
            for peer, word in awaited:
                value = memory[index[rank, peer, number % p.sets, word]][0]
                has_flag = p.flagged is None or word in p.flagged
                is_ready = not any((peer, first) in awaited for first in p.flagged or ())
                if (value - number) % p.epochs == 0 if has_flag else is_ready:
                    rest = number, awaited - {(peer, word)}
                    yield (changed(ranks, rank, rest), memory) if value == number else None

    start = ((0, frozenset()),) * p.ranks, ((0,),) * len(places)
    seen, waiting = {start}, [start]
    while waiting:
        ranks, _ = state = waiting.pop()
        following = list(steps(*state))
        if None in following:
            return "wrong value"
        if not following and any(rank != (last, frozenset()) for rank in ranks):
            return "deadlock"
        waiting += (new := set(following) - seen)
        seen |= new
    return None


@pytest.mark.slow
@pytest.mark.parametrize("protocol", [Protocol(2, 3), Protocol(3, 1)], ids=str)
def test_every_rank_reads_the_awaited_message_and_ends(protocol):
    assert first_fault(protocol) is None


@pytest.mark.parametrize(
    ("change", "fault"),
    [({"sets": 1}, "deadlock"), ({"epochs": 2}, "wrong value"), ({"flagged": (0,)}, "wrong value")],
)
def test_no_part_can_be_spared(change, fault):
    assert first_fault(replace(Protocol(2, 2), **change)) == fault
