"""The memory that a process may use, and what a run does when that runs out."""

import resource
from pathlib import Path

import psutil
import pytest
import torch
from support.runs import saved_step
from support.training import assert_same_splats, count, fit

from lightsplat import SplatModule
from lightsplat.callbacks import AnomalyDetector, DensificationScheduler, LastCheckpoint
from lightsplat.densification import AdaptiveRule
from lightsplat.gaussians.store import SplatStore
from lightsplat.utils.memory import cgroup_limits, total_memory


def exhaust(*_):
    torch.empty(1 << 60, dtype=torch.uint8)  # the allocator's own error, which has no class


@pytest.mark.parametrize(
    ("kind", "field"), [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")]
)
def test_a_ulimit_counts_less_what_the_process_has_taken(kind, field):
    before, room = resource.getrlimit(kind), 1 << 30
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), field) + room, before[1]))
    try:
        found = total_memory(torch.device("cpu"))
    finally:
        resource.setrlimit(kind, before)
    assert 0.7 * room < found <= room < total_memory(torch.device("cpu"))


@pytest.mark.parametrize(
    ("group", "root", "kind", "name"),
    [
        ("0::/job/step/task", "/", "cgroup2 cgroup2 rw", "memory.max"),
        ("0::/job/step/task", "/", "cgroup2 cgroup2 rw", "memory.high"),
        ("4:cpu,memory:/job/step/task", "/", "cgroup cgroup rw,memory", "memory.limit_in_bytes"),
        ("4:memory:/box/job/step/task", "/box", "cgroup cgroup rw,memory", "memory.limit_in_bytes"),
    ],
)
def test_every_cgroup_above_the_process_counts(tmp_path, group, root, kind, name):
    for level, limit in {"job/step/task": "max", "job/step": 900, "job": 500, "other": 1}.items():
        Path("mount", level).mkdir(parents=True, exist_ok=True)
        Path("mount", level, name).write_text(f"{limit}\n")
    Path("cgroup").write_text(f"9:pids:/other\n{group}\n")
    Path("mountinfo").write_text(f"40 36 0:36 {root} {tmp_path}/mount rw shared:9 - {kind}\n")
    assert list(cgroup_limits(tmp_path)) == [900, 500]


@pytest.mark.parametrize("place", [(AdaptiveRule, "refine"), (SplatStore, "edit")])
def test_a_refinement_that_does_not_fit_lowers_the_budget_for_good(place, monkeypatch, caplog):
    def run(steps, **options):
        densifier = DensificationScheduler(interval=4, stop=1.0)
        return count(fit(steps, densifier, LastCheckpoint("last.ckpt"), **options)), densifier

    with monkeypatch.context() as patch:
        patch.setattr(*place, exhaust)
        gaussians, densifier = run(6)
    assert (gaussians, densifier.counts["out_of_memory"]) == (400, 1)
    assert "Memory ran out in a refinement, at step 4 with 400 Gaussians" in caplog.text
    assert run(10, ckpt_path="last.ckpt")[0] <= 400 < run(10)[0]


class Cramped(SplatModule):
    """From step 5 on, only so many Gaussians fit, in the forward or the backward pass."""

    room, backward_fails, failures = 0, False, 99

    def render(self, *arguments, **options):
        result = super().render(*arguments, **options)
        if self.global_step >= 5 and self.training and count(self) > self.room and self.failures:
            self.failures -= 1
            result[0].register_hook(exhaust) if self.backward_fails else exhaust()
        return result


def cramped(**attributes):
    vars(module := Cramped()).update(attributes)
    return module


@pytest.mark.parametrize("backward_fails", [False, True])
def test_a_render_that_does_not_fit_drops_the_faintest(backward_fails, caplog):
    densifier, guard = DensificationScheduler(interval=8, stop=1.0), AnomalyDetector()
    module = fit(12, guard, densifier, module=cramped(room=300, backward_fails=backward_fails))
    assert (module.global_step, guard.incidents) == (12, [])
    assert 200 < count(module) <= 256 == 400 - densifier.counts["dropped_for_memory"]
    assert "The budget is lowered from 320 to 256" in caplog.text


def test_a_passing_lack_of_memory_costs_nothing():
    roomy = fit(8, module=cramped(failures=0))
    assert_same_splats(fit(8, module=cramped(failures=1, backward_fails=True)), roomy)


def test_gaussians_dropped_in_vain_are_still_in_the_checkpoint():
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        fit(8, LastCheckpoint("last.ckpt"), module=cramped())
    assert saved_step("last.ckpt") == 5
    assert count(SplatModule.load_from_checkpoint("last.ckpt")) == 400


def test_a_validation_that_does_not_fit_ends_nothing(monkeypatch, caplog):
    monkeypatch.setattr(SplatModule, "validation_step", exhaust)
    assert fit(2, limit_val_batches=1).global_step == 2
    assert "did not fit in memory" in caplog.text
