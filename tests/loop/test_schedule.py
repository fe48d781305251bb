"""The schedule against a loop that asks every trigger at every step. No device is involved."""

import dataclasses

import hypothesis
from hypothesis import strategies as st

from kauldron_lite._timeline import Timeline, Timer
from kauldron_lite._triggers import (
    AnyOf,
    EveryNEpochs,
    EveryNSteps,
    HaltBounds,
    Once,
    Trigger,
    ValueTrigger,
)
from kauldron_lite.loop._schedule import Attempt, Schedule

LONGEST = 40


@dataclasses.dataclass
class Listed(Trigger):
    """As a user writes one: with `fires_at` alone."""

    steps: set

    def fires_at(self, step):
        return step in self.steps


@dataclasses.dataclass
class LossAbove(ValueTrigger):
    limit: float

    def fires_at(self, step):
        return False

    def next_step(self, after):
        return None

    def bounds(self, step):
        return HaltBounds(loss_above=self.limit)

    def fires_on(self, step, loss, grad_norm):
        return loss > self.limit


steps, periods = st.integers(0, LONGEST), st.integers(1, 15)
plain = st.one_of(
    st.builds(EveryNSteps, periods, st.booleans()),
    st.builds(Once, steps),
    st.builds(Listed, st.sets(steps, max_size=4)),
)
by_step = plain | st.lists(plain, max_size=2).map(AnyOf)
names = st.sampled_from("abc")
schedules = st.builds(
    Schedule,
    last_step=st.integers(1, LONGEST),
    stop_after_steps=st.none(),
    log_metrics_every=periods,
    log_summaries_every=st.none() | periods,
    callbacks=st.dictionaries(names, by_step | st.builds(LossAbove, st.integers(5, 9))),
    evaluators=st.dictionaries(names, by_step),
    final_evaluators=st.frozensets(names),
    epochs=by_step,
    saves=by_step,
)


def loss_at(step):
    return step * 7 % 11


def step_by_step(schedule):
    for step in range(1, schedule.last_step + 1):
        is_last = step == schedule.last_step
        for name, when in sorted(schedule.callbacks.items()):
            if when.fires_at(step) or loss_at(step) > getattr(when, "limit", 11):
                yield step, f"callback {name}"
        for what in "summaries", "metrics":
            every = getattr(schedule, f"log_{what}_every")
            if every and (step == 1 or is_last or step % every == 0):
                yield step, what
        for name, run in schedule.evaluators.items():
            if run.fires_at(step) or (is_last and name in schedule.final_evaluators):
                yield step, f"evaluator {name}"
        yield from ((step, x) for x in ("epochs", "saves") if getattr(schedule, x).fires_at(step))


def by_plans(schedule, step, longest):
    """As `Run.train` goes: between a plan's ends, the host can only write rows."""
    while not schedule.is_over(step):
        plan = schedule.next(step, limit=longest and step + longest)
        assert step < plan.stop <= schedule.stop
        while step < plan.stop:
            due = plan.callbacks
            if loss_at(step + 1) >= plan.bounds.loss_above:
                plan = schedule.retry(step, Attempt(loss_at(step + 1), None, due))
            step += 1
            yield from ((step, f"callback {name}") for name in sorted(due | plan.callbacks))
            yield from [(step, "summaries")] * plan.summaries
            yield from [(step, "metrics")] * (plan.rows.next_step(step - 1) == step)
        yield from ((step, f"evaluator {name}") for name in schedule.evaluators_at(step))
        yield from ((step, x) for x in ("epochs", "saves") if getattr(schedule, x).fires_at(step))


@hypothesis.settings(max_examples=300)
@hypothesis.given(schedules, st.sets(steps, max_size=3), st.none() | periods)
def test_plans_pass_no_event_whatever_the_stops_and_resumes(schedule, stops, longest):
    found, step = [], 0
    for stop in [*sorted(stops), None]:
        launch = dataclasses.replace(schedule, stop_after_steps=stop)
        found += by_plans(launch, step, longest)
        step = launch.stop
    assert found == list(step_by_step(schedule))


@hypothesis.given(schedules, steps)
def test_a_plan_stops_only_where_the_host_is_needed(schedule, step):
    hypothesis.assume(step < schedule.last_step)
    every = EveryNSteps(7)
    schedule = dataclasses.replace(
        schedule, callbacks={}, evaluators={}, log_summaries_every=None, epochs=AnyOf(), saves=every
    )
    assert schedule.next(step).stop == min(step // 7 * 7 + 7, schedule.last_step)


@hypothesis.given(periods, st.integers(1, 3), st.integers(-10, 10), st.integers(10, LONGEST))
def test_epochs_follow_the_data_where_it_has_parted_from_the_step(length, n, lead, step):
    timeline = Timeline(length, lead)
    trigger = timeline.bind(EveryNEpochs(n))
    end = trigger.next_step(step)
    epoch, number = timeline.place_of(end)
    assert ((epoch + 1) % n, number) == (0, length - 1)
    assert [x for x in range(step + 1, end + 1) if trigger.fires_at(x)] == [end]


def test_a_timer_counts_from_the_end_of_its_event():
    timer = Timer(10)
    assert [timer.poll(step, now) for step, now in [(0, 0), (4, 9), (8, 10)]] == [
        False,
        False,
        True,
    ]
    timer.step = 12
    assert (timer.next_step(8), timer.fires_at(12), timer.next_step(12)) == (12, True, None)
    polls = [(10, 11), (12, 50), (20, 59), (30, 60)]
    assert [timer.poll(step, now) for step, now in polls] == [False, False, False, True]
