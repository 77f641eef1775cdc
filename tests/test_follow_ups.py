"""Work that comes after the chunks is committed piece by piece."""

import pytest

import patchlens
from patchlens import Example, Method, PatchlensError, Row, Saved
from patchlens.host.running import chunks

TASK = [Example(str(i), [i]) for i in range(40)]


class Power(Row):
    exponent: int
    value: int


class Powers(Method):
    needs_model = False
    tables = (Power,)

    def run(self, model, prompts):
        yield Power.columns(exponent=1, value=[int(prompt.id) for prompt in prompts])

    def follow_ups(self, context):
        total = context.sql("SELECT sum(value)::INT FROM power WHERE run_id = $run AND exponent = 1").item()
        return [(total, exponent) for exponent in (2, 3, 4)]

    def run_follow_up(self, model, follow_up):
        total, exponent = follow_up
        yield Power(exponent=exponent, value=total**exponent)

    def finish(self, context):
        yield Saved("rows", context.sql("SELECT count(*) FROM power WHERE run_id = $run").to_torch())


@pytest.fixture
def started(monkeypatch):
    """The follow-ups that were started, after a run that Ctrl-C stopped in its second."""
    seen, follow_up = [], chunks.follow_up

    def fragile(method, model, index):
        seen.append(index)
        if seen == [0, 1]:
            raise KeyboardInterrupt
        return follow_up(method, model, index)

    monkeypatch.setattr(chunks, "follow_up", fragile)
    with pytest.raises(KeyboardInterrupt):
        patchlens.run(Powers, task=TASK)
    return seen


def test_a_run_resumes_at_the_first_follow_up_that_it_lacks(started):
    assert patchlens.runs().select("status", "chunks").rows() == [("interrupted", "3/5")]
    run = patchlens.run(Powers, task=TASK)
    assert started == [0, 1, 1, 2]
    assert run.frame().tail(3)["value"].to_list() == [780**2, 780**3, 780**4]
    assert run.tensor("rows").item() == 43
    assert patchlens.runs().select("status", "chunks").rows() == [("done", "5/5")]


def test_a_run_does_not_resume_with_other_follow_ups(started, monkeypatch):
    monkeypatch.setattr("patchlens.host.running.job.Job.follow_ups", lambda *arguments: [(780, 4)])
    with pytest.raises(PatchlensError, match="named 3 follow-ups before it stopped, and now 1"):
        patchlens.run(Powers, task=TASK)
    assert patchlens.runs()["chunks"].item() == "3/5"
    assert patchlens.run(Powers, task=TASK, force=True).tensor("rows").item() == 41
