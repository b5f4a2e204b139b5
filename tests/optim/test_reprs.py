"""Optimizers and schedules show their settings."""

import hetu_bn as ht


def test_an_optimizer_shows_its_present_settings():
    optimizer = ht.optim.SGDOptimizer(0.5, momentum=0.9)
    optimizer.l2reg = 1e-4
    expected = "SGDOptimizer(learning_rate=0.5, l2reg=0.0001, momentum=0.9, nesterov=False)"
    assert repr(optimizer) == expected
    optimizer.learning_rate = ht.lr.FixedScheduler(1)
    assert repr(optimizer).startswith(
        "SGDOptimizer(learning_rate=FixedScheduler(learning_rate=1.0)"
    )


def test_a_schedule_shows_what_it_was_made_with():
    schedule = ht.lr.CosineScheduler(0.1, 20, warmup_steps=5)
    schedule.step()
    expected = "CosineScheduler(learning_rate=0.1, total_steps=20, warmup_steps=5, ending=0.0)"
    assert repr(schedule) == expected
    assert "patience=10, threshold=0.0001" in repr(ht.lr.ReduceOnPlateauScheduler(1))


def test_a_moving_average():
    average = ht.optim.MovingAverage([ht.init.ones((1,)), ht.init.ones((1,))], 0.5)
    assert repr(average) == "MovingAverage(2 variables, decay=0.5)"


def test_optimizers_that_look_alike_stay_apart():
    a, b = ht.Variable("a", [0.0]), ht.Variable("b", [0.0])
    first, second = ht.optim.SGDOptimizer(1), ht.optim.SGDOptimizer(1)
    executor = ht.Executor([first.minimize(a), second.minimize(b)], backends=["numpy"])
    executor.run()
    second.learning_rate = 10
    executor.run()
    assert {name: x.item() for name, x in executor.state_dict().items()} == {"a": -2, "b": -11}
