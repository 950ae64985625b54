"""`python -m benchmarks.gpu` without a GPU: real processes around small cases, and the races with a stand-in timer."""

import json
import os
import time
from functools import partial
from importlib import metadata

import pytest
import torch

from benchmarks import backends, model_race, race
from benchmarks.gpu import command, processes, results, stages, tables
from benchmarks.gpu.journal import Journal
from benchmarks.gpu.processes import Batch, Case, run_batch
from benchmarks.models import Model
from benchmarks.workloads import REGIONS, WORKLOADS
from torchfuser.frontend.backend import backend as our_backend

# A case that does not import torch, and so starts at once.
SMALL_CASE = """
import os, signal, time
from benchmarks.gpu import machine_lock

def measure(journal, steps, dry_run=True):
    def act(step):
        if step == "raise":
            raise ValueError("on purpose")
        if step == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if step == "hang" or (step == "hang once" and journal.steps[step]["begun"] == 1):
            time.sleep(60)
        if step == "compile":
            time.sleep(0.5)
        if step == "time":
            with journal.waiting(step):
                machine_lock.take_alone(journal.folder)
        return {"us": 1.0, "process": os.getpid(), "at": time.time()}

    for step in steps:
        journal.run(step, lambda: act(step))
"""


@pytest.fixture
def batch_of(tmp_path):
    (tmp_path / "small_case.py").write_text(SMALL_CASE)

    def batch_of(cases, workers=2, most_silent_seconds=60):
        cases = [Case(name, "small_case", {"steps": steps}) for name, steps in cases.items()]
        return Batch(cases, workers, 0, most_silent_seconds, {"PYTHONPATH": str(tmp_path)})

    return batch_of


def run(batch, folder):
    records = {}
    assert run_batch(batch, records, folder, time.monotonic() + 120, lambda case: None)
    return records


def test_a_step_that_raises_or_crashes_loses_no_other(batch_of, tmp_path):
    records = run(batch_of({"bad": ["first", "raise", "crash", "last"], "good": ["only"]}), tmp_path)
    steps = records["bad"]["steps"]
    assert "on purpose" in steps["raise"]["failure"]
    assert "crashed" in steps["crash"]["failure"]
    assert steps["first"]["process"] != steps["last"]["process"]
    assert "us" in records["good"]["steps"]["only"]


def test_a_step_that_hangs_is_given_up(batch_of, tmp_path):
    steps = run(batch_of({"case": ["hang", "last"]}, most_silent_seconds=1.5), tmp_path)["case"]["steps"]
    assert "hung" in steps["hang"]["failure"]
    assert "us" in steps["last"]


def test_a_case_that_cannot_start_is_given_up_with_its_output(tmp_path):
    records = run(Batch([Case("case", "no_such_module", {})], 1, 0, 60), tmp_path)
    assert "No module named 'no_such_module'" in records["case"]["failure"]


def test_a_timing_waits_for_those_that_compile_but_not_for_one_that_crashed(batch_of, tmp_path):
    cases = {"quick": ["compile", "time"], "slow": ["hang once"], "bad": ["crash"]}
    records, batch = {}, batch_of(cases, workers=3)
    assert not run_batch(batch, records, tmp_path, time.monotonic() + 3, lambda case: None)
    assert records["quick"]["steps"]["time"] == {"begun": 0}  # waiting is no attempt
    assert run_batch(batch, records, tmp_path, time.monotonic() + 120, lambda case: None)
    assert "us" in records["quick"]["steps"]["time"]


def test_a_checkout_that_is_not_installed_gets_an_entry_point(tmp_path, monkeypatch):
    monkeypatch.setattr(metadata, "entry_points", lambda **selection: [])
    processes.declare_backend(tmp_path)
    (distribution,) = metadata.distributions(path=[str(tmp_path)])
    assert distribution.entry_points.select(group="torch_dynamo_backends")["torchfuser"].load() is our_backend


@pytest.fixture
def small_stages(batch_of, monkeypatch):
    def use(**cases):
        made = {stage: lambda choices, own=own: [batch_of(own)] for stage, own in cases.items()}
        monkeypatch.setattr(command, "STAGES", made)

    return use


def test_a_part_stops_in_time_and_the_next_goes_on_elsewhere(small_stages, tmp_path, capsys):
    small_stages(fresh={"a": ["floor", "hang once", "default", "torchfuser"]}, fitted={"b": ["floor"]})
    began = time.monotonic()
    assert command.main([str(tmp_path / "one"), "--dry-run", "--seconds", "3"]) == command.UNFINISHED
    assert time.monotonic() - began < 20
    assert "Cases that remain: fresh (1), fitted (1)." in capsys.readouterr().out
    first = results.load(tmp_path / "one")
    floor = first["stages"]["fresh"]["a"]["steps"]["floor"]
    with pytest.raises(ProcessLookupError):
        os.kill(floor["process"], 0)

    assert command.main([str(tmp_path / "two"), "--dry-run", "--resume", str(tmp_path / "one/results.json")]) == 0
    second = results.load(tmp_path / "two")
    assert second["stages"]["fresh"]["a"]["steps"]["floor"] == floor
    assert (second["seed"], len(second["parts"]), second["setup"]["measured"]) == (first["seed"], 2, False)
    capsys.readouterr()
    command.main([str(tmp_path / "two"), "--tables"])
    printed = capsys.readouterr().out
    assert printed == (tmp_path / "two/tables.md").read_text()
    assert printed.startswith("**NOT MEASURED")


def test_a_failure_sets_the_status_and_is_run_again_on_request(small_stages, tmp_path):
    small_stages(fresh={"a": ["floor", "raise"]})
    assert command.main([str(tmp_path), "--dry-run"]) == command.FAILED
    small_stages(fresh={"a": ["floor", "mended"]})
    assert command.main([str(tmp_path), "--dry-run"]) == command.FAILED
    assert command.main([str(tmp_path), "--dry-run", "--retry"]) == 0


def test_results_of_other_code_or_another_seed_are_not_continued(small_stages, tmp_path, monkeypatch, capsys):
    small_stages()
    monkeypatch.setattr(results, "ROOT", tmp_path)  # which has no git metadata
    command.main([str(tmp_path), "--dry-run", "--seed", "1"])
    assert results.load(tmp_path)["commit"] is None
    monkeypatch.setattr(results, "source_digest", lambda: "other")
    with pytest.raises(SystemExit):
        command.main([str(tmp_path), "--dry-run", "--seed", "2"])
    assert "and is other; the seed was 1 and is 2" in capsys.readouterr().err


SMALL_SUITE = """
import os, pytest
def test_passes(): pass
def test_crashes(): os._exit(9)
def test_fails(): assert 1 == 2
@pytest.mark.gpu
def test_risky(): pass
@pytest.mark.pretrained
def test_downloads(): pass
def test_skips(): pytest.skip()
"""


def test_each_test_is_run_by_one_share_and_a_crash_loses_no_other(tmp_path):
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "test_small.py").write_text(SMALL_SUITE)
    (tmp_path / "test_broken.py").write_text("import no_such_module")
    common = {"selection": "others", "shares": 2, "match": "", "pytest_arguments": [str(tmp_path)], "dry_run": False}
    cases = [Case(str(share), "benchmarks.gpu.suite", common | {"share": share}) for share in range(2)]
    records = run(Batch(cases, 2, 0, 60, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}), tmp_path)
    outcomes = [(test, entry.get("outcome")) for record in records.values() for test, entry in record["steps"].items()]
    assert sorted((test.rpartition("::")[2], outcome) for test, outcome in outcomes) == [
        ("test_broken.py", None),
        ("test_broken.py", None),
        ("test_crashes", None),
        ("test_fails", None),
        ("test_passes", "passed"),
        ("test_skips", "skipped"),
    ]


def test_the_stages_cover_every_workload_and_freeze_only_inference():
    choices = stages.Choices(seed=5, match="", most_workers=16, dry_run=False)
    cases = {stage: [case for b in make(choices) for case in b.cases] for stage, make in stages.STAGES.items()}
    assert list(cases)[:5] == ["risky", "suite", "overlap", "waits", "fresh"]
    assert [(case.name, case.arguments["seed"]) for case in cases["fresh"]] == [(name, 5) for name in WORKLOADS]
    assert [case.name for case in cases["regions"]] == list(REGIONS)
    modes = lambda model: {case.arguments["backend"] for case in cases["models"] if case.arguments["name"] == model}
    assert modes("bert_infer_1") == {"eager", "torchfuser", *backends.INDUCTOR}
    assert modes("bert_infer_1") - modes("bert_train_4") == {"freezing", "max-autotune, freezing"}
    json.dumps([case.arguments for own in cases.values() for case in own])


@pytest.fixture
def journal(tmp_path):
    (tmp_path / "journal").touch()
    return Journal(tmp_path / "journal")


@pytest.mark.parametrize("name, freezes", [("pointwise/geglu_train", False), ("product/int8_1", True)])
def test_a_dry_race_runs_every_backend(name, freezes, journal):
    race.measure(journal, name, seed=1, dry_run=True)
    assert journal.steps.pop("floor")["sizes"] != (WORKLOADS | REGIONS)[name].sizes
    assert {"eager", "default", "max-autotune", "torchfuser"} <= journal.steps.keys()
    assert ("freezing" in journal.steps) == freezes
    assert all(entry["error"] < tables.KERNEL_TOLERANCE for entry in journal.steps.values())


def test_a_dry_model_race_checks_inference_against_eager(journal, monkeypatch):
    monkeypatch.setitem(model_race.MODELS, "small", partial(Model, None, trains=False))
    for backend in ("torchfuser", "max-autotune, freezing"):
        model_race.measure(journal, "small", backend, dry_run=True)
        assert journal.steps[backend]["error"] < 1e-5


def test_a_nan_in_any_result_is_an_error():
    ones = torch.ones(2)
    assert not backends.worst_error([ones, ones * torch.nan], [ones, ones]) < 1
    assert backends.worst_error([ones * 0], [ones * 0]) == 0


def markdown_of(stage, cases):
    setup = {"measured": True, "gpu": "GPU", "torch": "", "triton": "", "python": "", "source": ""}
    records = {name: {"done": steps is not None, "steps": steps or {}} for name, steps in cases.items()}
    return tables.markdown({"setup": setup, "commit": None, "seed": 0, "parts": [], "stages": {stage: records}})


def test_the_headline_is_against_inductors_best_and_leaves_out_our_wrong_results():
    def steps(default, tuned, ours, error=0.0):
        theirs = {"default": {"us": default}, "max-autotune": {"us": tuned, "error": 1.0}}
        return {"floor": {"us": 10}, **theirs, "torchfuser": {"us": ours, "error": error}}

    cases = {"a": steps(90, 80, 10), "b": steps(20, 30, 40), "c": steps(50, 50, 1, error=float("nan"))}
    text = markdown_of("fresh", cases)
    assert "| Workloads at fresh sizes (2 of 3) | **2.00x** | 2.00x | 4.00x | 4.24x | 1 of 1 | `b` 100% |" in text
    assert "- fresh: c: torchfuser: differs from eager by nan" in text


def test_a_model_has_no_ratio_until_every_mode_has_been_tried():
    cases = {"m: torchfuser": {"torchfuser": {"us": 10}}, "m: default": {"default": {"us": 50}}}
    assert "5.00x" not in markdown_of("models", cases | {"m: freezing": None})
    failed = {"m: freezing": {"freezing": {"failure": "why"}}}
    assert "(1 of 1; a mode of Inductor's failed in 1) | **5.00x**" in markdown_of("models", cases | failed)
