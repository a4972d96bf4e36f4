import random

from recaption.worker.launch.crew import divide_cores
from recaption.worker.launch.dealer import Dealer


def test_each_item_is_finished_once_through_any_deaths():
    for seed in range(200):
        rng, dealer = random.Random(seed), Dealer()
        count, hands, done = rng.randint(1, 40), {seat: [] for seat in range(rng.randint(1, 6))}, []
        dealer.queue += range(count)
        for seat in hands:
            dealer.seat(seat)
        while len(done) < count:
            seat, luck = rng.choice(list(hands)), rng.random()
            if luck < 0.05:
                assert list(dealer.unseat(seat)) == hands[seat]
                dealer.queue += hands[seat]
                dealer.seat(seat)
                hands[seat] = []
            elif luck < 0.4 and hands[seat]:
                done.append(hands[seat].pop(0))
                dealer.give_back(seat, done[-1])
            else:
                dealer.ask(seat)
            for receiver, item in dealer.deal(0):
                hands[receiver].append(item)
            assert luck < 0.4 or hands[seat] or not dealer.queue, "an idle worker was refused"
            assert dealer.held == sum(map(len, hands.values()))
        assert sorted(done) == list(range(count))


def test_the_first_to_load_does_not_take_all_of_a_small_job():
    dealer = Dealer()
    dealer.queue += range(8)
    dealer.seat(0)
    dealer.seat(1)
    assert [item for _ in range(8) for _, item in (dealer.ask(0) or dealer.deal(0))] == [0, 1, 2, 3]


def test_workers_get_whole_cores_of_their_own():
    cores = [[core, core + 5] for core in range(5)]
    assert divide_cores(cores, 2, 2) == [[0, 5, 1, 6], [2, 7, 3, 8, 4, 9]]
    assert divide_cores(cores, 2, 3) == []
