"""Whole runs, on pictures small enough for a CPU."""

import csv
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import aeroedge
from aeroedge import InputError, ModelError
from aeroedge.data.scenes import write_scenes
from aeroedge.models.catalog import STARTER_FILE
from aeroedge.models.checkpoint import Checkpoint, read_tensors
from aeroedge.training import loop
from aeroedge.training.run_folder import MapScores, locked
from tests.support.datasets import PLAIN, TINY_HW, write_tiny_set

BRIEF = {"size_hw": TINY_HW, "batch": 4, "epochs": 4, "validations": 1, "precision": "fp32"}


def train(model, data, output="run", on_point=lambda _: None, **settings):
    return aeroedge.train(model, data, output, val=data, settings=BRIEF | settings, on_point=on_point)


def same_tensors(*folders):
    one, other = (load_file(Path(folder, "state.safetensors")) for folder in folders)
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


@pytest.mark.parametrize(
    ("model", "images", "settings"),
    [
        ("aerolight", 8, {"batch": 4, "epochs": 45}),
        ("aero-yolo26n", 2, {"batch": 2, "epochs": 110}),
        ("aero-yolo26s", 2, {"batch": 2, "epochs": 140, "optimizer": "adamw"}),
    ],
)
@pytest.mark.slow
def test_each_architecture_learns_a_small_set_from_scratch(model, images, settings):
    data = write_tiny_set("data", images)
    run = train(model, data, **PLAIN | settings)
    assert run.history[-1].map50 > 0.8
    assert aeroedge.evaluate(run.best, data).map50 == pytest.approx(run.history[-1].map50, abs=0.02)
    with Path("run/history.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert float(rows[-1]["box_loss"]) < 0.5 * float(rows[0]["box_loss"])
    assert Path("run/curves.png").read_bytes().startswith(b"\x89PNG")


_KILLED_AT_EPOCH_2 = """
import os, signal, sys, aeroedge, aeroedge.training.loop
aeroedge.training.loop.SAVE_EVERY_S = 0
aeroedge.train("aerolight", {data!r}, "run", val={data!r}, settings={settings!r},
               on_point=lambda point: point.epoch >= 1.5 and os.kill(os.getpid(), signal.SIGKILL))
"""


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_very_same_weights_and_another_seed_does_not(tiny_set):
    settings = BRIEF | {"mixup": 0.5, "finish": 0.3}
    script = _KILLED_AT_EPOCH_2.format(data=str(tiny_set), settings=settings)
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    epochs = []
    resumed = train("aerolight", tiny_set, on_point=lambda point: epochs.append(point.epoch), **settings)
    straight = train("aerolight", tiny_set, "straight", **settings)
    assert min(epochs) == 1.5
    assert same_tensors("run", "straight")
    assert [one.class_loss for one in resumed.history] == [one.class_loss for one in straight.history]
    train("aerolight", tiny_set, "other", **settings | {"seed": 1})
    assert not same_tensors("run", "other")


def test_musgd_resumes_exactly_between_crops_and_whole_frames(tiny_set):
    settings = {"size_hw": (96, 96), "crop": 64, "epochs": 2, "validations": 2, "finish": 0.25, "without": ["eeca"]}

    def interrupt(point):
        if point.map50 is not None:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train("aero-yolo26n", tiny_set, on_point=interrupt, **settings)
    run = train("aero-yolo26n", tiny_set, **settings)
    train("aero-yolo26n", tiny_set, "straight", **settings)
    assert same_tensors("run", "straight")
    assert Checkpoint.load(run.last).description.architecture.without == ("eeca",)


def test_crops_are_cut_at_the_images_own_scale_unless_a_size_is_given():
    write_scenes(Path("data"), 2, (150, 250), 0)
    run = aeroedge.train("aerolight", "data", val="data", settings={"crop": 64, "batch": 2, "epochs": 1})
    assert Checkpoint.load(run.last).description.input.size_hw == (160, 256)


def test_a_time_budget_fits_the_whole_schedule(tiny_set, monkeypatch):
    clock_s = [0.0]
    monkeypatch.setattr(loop, "time", type("Clock", (), {"monotonic": lambda: clock_s[0]}))
    settings = {"size_hw": TINY_HW, "batch": 4, "minutes": 0.5, "validations": 1, "precision": "bf16"}
    run = aeroedge.train(
        "aerolight", tiny_set, settings=settings, progress=lambda *_: clock_s.insert(0, clock_s[0] + 10)
    )
    assert [(point.elapsed_s, point.map50 is None) for point in run.history] == [(10, True), (20, True), (30, False)]
    assert run.last == Path("runs/aerolight/last.safetensors")


def test_fine_tuning_keeps_the_classes_that_it_knows_and_adds_the_new(tiny_set):
    shutil.copytree(tiny_set, "data")
    Path("data/classes.txt").write_text("Car\nlorry\n")
    run = train("starter", "data", epochs=1, learning_rate=1e-9)
    starter, tuned = (Checkpoint.load(path) for path in (STARTER_FILE, run.last))
    assert tuned.description.class_names == ("Car", "lorry")
    old, new = (one.network.head.classes[0] for one in (starter, tuned))
    assert torch.equal(new.weight[0], old.weight[3]) and new.bias[1] < -6
    assert torch.equal(*(one.network.neck.shrink[0].conv.weight for one in (starter, tuned)))


def test_fine_tuning_changes_between_the_heads_and_else_keeps_the_checkpoints_choice(tiny_set):
    both = train("aero-yolo26n", tiny_set, "both", epochs=1).last
    still = {"epochs": 1, "learning_rate": 1e-9}
    with_nms = train(both, tiny_set, "nms", nms=True, **still).last
    kept = train(with_nms, tiny_set, "kept", **still).last
    back = train(with_nms, tiny_set, "back", nms=False, **still).last
    assert [Checkpoint.load(path).contract.head.needs_nms for path in (both, with_nms, kept, back)] == [0, 1, 1, 0]
    name = "box_features.0.0.conv.weight"
    one_to_many = load_file(both)[f"teacher.{name}"]
    assert not torch.allclose(one_to_many, load_file(both)[f"head.{name}"], atol=1e-3)
    for path, head in [(with_nms, "head"), (kept, "head"), (back, "head"), (back, "teacher")]:
        torch.testing.assert_close(load_file(path)[f"{head}.{name}"], one_to_many)


def test_frozen_stages_keep_their_weights_and_norms_also_across_a_resume(tiny_set):
    def interrupt(point):
        raise KeyboardInterrupt

    settings = {"epochs": 2, "validations": 2, "freeze": 2}
    with pytest.raises(KeyboardInterrupt):
        train("starter", tiny_set, on_point=interrupt, **settings)
    start, tuned = load_file(STARTER_FILE), load_file(train("starter", tiny_set, **settings).last)
    changed = {name[:8] for name in start if name.startswith("stages.") and not torch.equal(start[name], tuned[name])}
    assert changed == {"stages.2", "stages.3"}


@pytest.mark.parametrize(
    ("settings", "message"), [({"freeze": 1}, "`freeze` needs a checkpoint"), ({"nms": False}, "always has NMS")]
)
def test_a_setting_that_cannot_apply_is_refused(tiny_set, settings, message):
    with pytest.raises(InputError, match=message):
        train("aerolight", tiny_set, **settings)


_TWO_PROCESSES = """
import os, aeroedge, safetensors.torch
from aeroedge.training import augment, batches, loop

rank, run, seen = os.environ["RANK"], loop.Loop.run, []
batches.augment = lambda chosen, *more: seen.append([x.path.name for x in chosen]) or augment.augment(chosen, *more)

def run_and_tell(self):
    run(self)
    weights = {{name: x.detach().contiguous() for name, x in self.learner.network.named_parameters()}}
    safetensors.torch.save_file(weights, rank + ".safetensors", {{"seen": " ".join(sum(seen[:2], []))}})

loop.Loop.run = run_and_tell
aeroedge.train("aero-yolo26n", {data!r}, "run", val={data!r}, settings={settings!r})
"""


def test_two_processes_share_the_images_and_keep_the_same_weights(tiny_set):
    Path("job.py").write_text(_TWO_PROCESSES.format(data=str(tiny_set), settings=BRIEF | {"epochs": 2}))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    subprocess.run([*torchrun, *rendezvous, "job.py"], check=True, timeout=120)
    (first, first_told), (second, second_told) = (read_tensors(Path(f"{rank}.safetensors")) for rank in "01")
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert sorted(f"{first_told['seen']} {second_told['seen']}".split()) == sorted(
        p.name for p in tiny_set.glob("*.jpg")
    )
    trained = Checkpoint.load(Path("run/last.safetensors"))
    assert not torch.equal(
        first["head.boxes.0.weight"], trained.description.architecture.network(2).head.boxes[0].weight
    )
    assert trained.description.training["processes"] == 2


def test_a_folder_is_never_overwritten_by_another_run(tiny_set):
    before = train("aerolight", tiny_set, epochs=1, generated=2).best.read_bytes()
    assert train("aerolight", tiny_set, epochs=1, generated=2).best.read_bytes() == before
    with pytest.raises(InputError, match="another run: epochs was 1 and is now 2"):
        train("aerolight", tiny_set, epochs=2, generated=2)
    with pytest.raises(InputError, match="another run: data was"):
        train("aerolight", write_tiny_set("fewer", 3), epochs=1, generated=2)
    with locked(Path("run")), pytest.raises(InputError, match="Another process"):
        train("aerolight", tiny_set, epochs=1, generated=2)
    Path("run/state.safetensors").unlink()
    with pytest.raises(InputError, match=r"holds best\.safetensors but no state"):
        train("aerolight", tiny_set)
    assert Path("run/best.safetensors").read_bytes() == before


def test_a_run_that_diverges_stops_and_writes_no_checkpoint(tiny_set, monkeypatch):
    monkeypatch.setattr("aeroedge.training.learner.rate_factor", lambda _: 1e30)
    with pytest.raises(ModelError, match=r"diverged.*learning_rate"):
        train("aerolight", tiny_set)
    assert not list(Path("run").glob("*.safetensors"))


def test_fine_tuning_shows_the_starting_score_and_best_is_never_worse(monkeypatch):
    scores = iter([MapScores(0.6, 0.4), MapScores(0.5, 0.3)])
    monkeypatch.setattr(loop.Loop, "_score", lambda _: next(scores))
    data, notes = write_tiny_set("data", 4), []
    for _ in range(2):  # the second call finds the run finished
        run = aeroedge.train("starter", data, "run", val=data, settings=BRIEF | {"epochs": 1}, on_note=notes.append)
    assert run.start_scores == (0.6, 0.4) and notes.count("Before training: mAP50 60.0%, mAP50-95 40.0%.") == 2
    start, best, last = (load_file(path) for path in (STARTER_FILE, run.best, run.last))
    name = next(name for name in start if start[name].ndim == 4)
    assert torch.equal(best[name].float(), start[name].float()) and not torch.equal(last[name], best[name])
