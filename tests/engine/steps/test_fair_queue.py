"""Who starts next and who gives way, on a backend in which each running sequence draws a token a step."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from weir_engine.fair_queue import Claim, FairQueue, interleaved
from weir_engine.interface import Share


class Server:
    def __init__(self, slots):
        self.slots, self.queue = slots, FairQueue()
        self.preemptions, self.finished, self.tokens = 0, [], Counter()

    def ask(self, key="", tokens=1000, n=1, weight=1, priority=0, prompt=10):
        share = Share(key, weight, f"request {random.random()}", priority)
        generations = [
            SimpleNamespace(
                share=share, prompt=range(prompt), draws=0, turn=SimpleNamespace(max_tokens=tokens, tokens=[])
            )
            for _ in range(n)
        ]
        claims = list(map(Claim, generations))
        for claim in claims:
            self.queue.add(claim)
        return claims[0]

    def place(self, claim):
        if len(self.queue.running) == self.slots:
            if not (other := self.queue.displaced_by(claim)):
                return False
            self.queue.put_back(other)
            self.preemptions += 1
        return True

    def run(self, steps=1):
        for _ in range(steps):
            self.queue.admit(lambda _: True, self.place)
            for claim in list(self.queue.running):
                claim.generation.draws += 1
                claim.generation.turn.tokens.append(0)
                self.tokens[claim.key] += 1
                if not claim.steps_left():
                    self.queue.remove(claim)
                    self.finished.append(claim)

    def held(self):
        return Counter(claim.key for claim in self.queue.running)


def test_a_lone_key_has_every_slot_and_another_gets_its_weights_share_at_once():
    server = Server(8)
    for _ in range(20):
        server.ask("a")
    server.run()
    assert server.held() == {"a": 8}
    server.ask("b", n=20, weight=3)
    server.run()
    assert server.held() == {"a": 2, "b": 6}
    server.run(100)
    assert server.preemptions == 6


def test_a_light_key_still_gets_a_slot():
    server = Server(2)
    server.ask("heavy", n=14, weight=100)
    server.run()
    server.ask("light")
    server.run(10)
    assert (server.tokens["light"], server.preemptions) == (10, 1)


def test_more_keys_than_slots_take_turns():
    server = Server(1)
    for key in "abc":
        server.ask(key, n=3)
    server.run(6 * 32)
    assert server.tokens == dict.fromkeys("abc", 64)


def test_a_key_with_many_short_requests_cannot_keep_the_only_slot():
    server = Server(1)
    for _ in range(50):
        server.ask("a", tokens=5)
    server.run(2)
    other = server.ask("b", tokens=5)
    server.run(8)
    assert server.finished[1] is other


@pytest.mark.parametrize("priority", [0, -9])
def test_a_request_with_many_choices_makes_way_for_its_keys_next(priority):
    server = Server(16)
    server.ask(n=100, priority=priority)
    server.run()
    other = server.ask(tokens=1000 if priority == 0 else 4)
    server.run()
    assert (other.generation.draws, server.preemptions) == (1, 1)


def test_equal_requests_of_one_key_run_in_order_and_none_is_interrupted():
    server = Server(2)
    asked = []
    for _ in range(12):
        asked.append(server.ask(tokens=40))
        server.run(7)
    server.run(240)
    assert (server.finished, server.preemptions) == (asked, 0)


def test_a_small_request_passes_its_keys_long_ones_which_still_run_half_of_the_time():
    server = Server(1)
    long = server.ask()
    server.ask()
    server.run()
    first = server.ask(tokens=4)
    server.run(4)
    assert server.finished == [first]
    for _ in range(100):
        server.ask(tokens=4)
    server.run(200)
    assert long.generation.draws == 101


def test_a_lower_priority_goes_first_but_takes_nothing_from_another_key():
    server = Server(1)
    server.ask("a", tokens=10)
    server.run()
    later, sooner = server.ask("a", tokens=10, priority=5), server.ask("a", tokens=10, priority=-5)
    other = server.ask("b", tokens=10, priority=100)
    server.run(39)
    assert server.finished[1:] == [other, sooner, later]


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_finishes_with_no_slot_idle_and_few_preemptions(seed):
    chance = random.Random(seed)
    server, asked, tokens = Server(chance.choice([1, 2, 5, 16])), 0, 0
    weights = {key: chance.choice([0.5, 1, 4]) for key in "abcd"}
    for _ in range(40):
        key, n, length = chance.choice("aaabcd"), chance.choice([1, 1, 1, 9]), chance.choice([2, 30, 150])
        server.ask(key, length, n, weights[key], chance.choice([0, 0, -1, 1]))
        asked, tokens = asked + n, tokens + n * length
        server.run(chance.randrange(6))
    while left := asked - len(server.finished):
        before = server.tokens.total()
        server.run()
        assert server.tokens.total() - before == min(left, server.slots)
    assert server.preemptions < asked + tokens / 32


def test_any_start_of_a_steps_rows_is_shared_by_key_and_then_by_request():
    server = Server(0)
    wide, narrow = server.ask("a", n=50), server.ask("a")
    server.ask("b", n=50, weight=2)
    first = interleaved(server.queue.waiting)[:9]
    assert Counter(claim.key for claim in first) == {"a": 3, "b": 6}
    assert Counter(claim.request for claim in first if claim.key == "a") == {
        wide.request: 2,
        narrow.request: 1,
    }


def test_a_light_key_has_a_row_in_every_step_beside_a_heavy_one():
    server = Server(0)
    server.ask("heavy", n=50, weight=100)
    light = server.ask("light")
    assert light in interleaved(server.queue.waiting)[:24]
