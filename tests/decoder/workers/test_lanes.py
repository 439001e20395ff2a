from weir_decoder.workers.lanes import Lanes
from weir_protocol.keys import Key

A, B, C = Key(name="a"), Key(name="b"), Key(name="c")


def served(lanes, tickets):
    """The tickets' indices in the order of their turns, when each leaves at once."""
    order = []
    while waiting := [at for at, each in enumerate(tickets) if at not in order and each.granted.is_set()]:
        order.append(waiting[0])
        lanes.leave(tickets[waiting[0]])
    return order


def test_keys_take_turns_however_many_tickets_one_has():
    lanes, keys = Lanes(1), [A] * 5 + [B] * 2 + [C]
    order = served(lanes, [lanes.enter(key) for key in keys])
    assert "".join(keys[at].name for at in order) == "aabcabaa"


def test_one_keys_oldest_and_newest_take_turns():
    lanes = Lanes(1)
    assert served(lanes, [lanes.enter(A) for _ in range(6)]) == [0, 1, 5, 2, 4, 3]


def test_a_ticket_that_leaves_while_it_waits_gets_no_place():
    lanes = Lanes(1)
    first, second, third = (lanes.enter(key) for key in (A, B, A))
    lanes.leave(second)
    lanes.leave(first)
    assert (second.granted.is_set(), third.granted.is_set()) == (False, True)


def test_a_key_with_every_place_gives_up_its_newest_down_to_its_share():
    for weight, evicted in (1, [4, 5, 3]), (2, [4, 5, 3, 2]):
        lanes = Lanes(6)
        held = [lanes.enter(A) for _ in range(8)]
        assert not any(each.evicted for each in held)
        for _ in range(6):
            lanes.enter(Key(name="b", weight=weight))
        assert [at for at, each in enumerate(held) if each.evicted] == sorted(evicted)
