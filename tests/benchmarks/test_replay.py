"""The simulator's replay, on steps whose answers can be worked out by hand."""

from benchmarks.scaling.replay import shares, step_time, team_size


def test_teams_and_shares():
    assert [team_size(*x) for x in [(9, 10**6, 4), (3, 10**6, 4), (9, 6000, 4), (9, 0, 4)]] == [
        4,
        3,
        2,
        1,
    ]
    assert shares(5, 2) == [range(3), range(3, 5)]


def test_an_idle_thread_takes_over_tasks_and_repeats_their_set_up():
    assert step_time([1, 1, 1, 1], 2, 0) == 2
    assert step_time([1, 1, 1, 4, 4, 4], 2, 0) == 8
    # The second share's first task has a set-up of 6. The first thread comes free at 3.
    assert step_time([1, 1, 1, 8, 2, 2], 2, 0) == 3 + 6 + 2


def test_synchronizing_costs_more_for_a_larger_team_but_not_in_proportion():
    two, sixty_four = (step_time([100] * team, team, 1) - 100 for team in (2, 64))
    assert 0 < two < sixty_four < 3 * two
