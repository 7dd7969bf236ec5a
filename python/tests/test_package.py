import html
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import datasets
import nbclient
import nbformat
import numpy
import pandas
import pytest

import rushlight

COMMAND = Path(sys.executable).with_name("rushlight")
ROWS = [{"prompt": f"żółw {at}", "response": "yes", "id": at} for at in range(12)]
QUICK = {"steps": 2, "batch": 2, "max_tokens": 2, "no_sample": True, "device": "cpu"}


def weights(run):
    return Path(run, "model/model.safetensors").read_bytes()


def command(tiny, *more):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    flags = "--data rows.jsonl --batch 2 --max-tokens 2 --no-sample --device cpu"
    return [COMMAND, "train", "--model", tiny, *flags.split(), *more]


def wait_for_steps(folder):
    metrics, start = Path(folder, "metrics.jsonl"), time.monotonic()
    while not (metrics.exists() and metrics.stat().st_size) and time.monotonic() - start < 60:
        time.sleep(0.005)


def test_each_form_of_data_trains_as_the_command_does(tiny):
    subprocess.run(command(tiny, "--out", "expected", "--steps", "2"), check=True)
    table, frame = datasets.Dataset.from_list(ROWS), pandas.DataFrame(ROWS)
    forms = [
        Path("rows.jsonl"),
        ROWS,
        iter(ROWS),
        frame.assign(id=pandas.array([None] * 12, "Int64"), date=pandas.Timestamp(0)),
        table,
        table.to_iterable_dataset(),
        datasets.DatasetDict(train=table, unsupervised=table, test=table.select([0])),
        datasets.Dataset.from_dict({"at": range(12)}).with_transform(lambda it: table[it["at"]]),
        [ROWS[:3], frame[3:7], table.select(range(7, 12))],
    ]
    for number, data in enumerate(forms):
        run = rushlight.train(model=tiny, data=data, out=f"run-{number}", **QUICK)
        assert weights(run) == weights("expected"), number
    assert len(run.metrics) == run.summary["last_step"] == 2


def test_a_run_is_evaluated_asked_and_exported(tiny, capsys):
    run = rushlight.train(tiny, ROWS, "run", val_data=ROWS[:2], lora=2, recompute=False, **QUICK)
    assert run.summary["settings"]["--no-recompute"]
    assert f"The model is in {run.folder / 'model'}" in capsys.readouterr().out
    loss = rushlight.evaluate(run, ROWS[:2], device="cpu")["loss"]
    assert loss == pytest.approx(run.summary["selected"]["loss"], abs=1e-4)
    turns = numpy.array([{"role": "user", "content": "a\u2028b"}])
    asked = pandas.DataFrame({"messages": [turns], "id": ["\u2028"]})
    [answer] = rushlight.predict(run, asked, max_tokens=3, stop=["x y", "-z"], device="cpu")
    assert (answer["row"], answer["id"], len(answer["tokens"])) == (1, "\u2028", 3)
    assert rushlight.export(run, "out/a.gguf", quant="q8_0").read_bytes()[:4] == b"GGUF"
    assert html.escape(Path("run/report.html").read_text()) in run._repr_html_()


def test_the_names_of_a_data_sets_classes_are_kept(tiny):
    table = datasets.Dataset.from_dict({"text": list("abcdefgh"), "label": [0, 1] * 4})
    table = table.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    with pytest.raises(rushlight.Error, match="the same labels"):
        rushlight.train(tiny, [table, [{"text": "i", "label": 0}]], "mixed", device="cpu")
    run = rushlight.train(tiny, table, "run", steps=1, val_fraction=0, device="cpu")
    assert rushlight.predict(run, [{"text": "a"}], device="cpu")[0]["label"] in ["no", "yes"]


def test_a_function_grades_on_the_callers_thread_and_a_resume_needs_it_again(tiny):
    def grader(prompt, completion, row):
        assert threading.current_thread() is threading.main_thread()
        assert isinstance(completion, str) and "żółw" in str(prompt)
        return row["id"] < 3

    figures = rushlight.evaluate(tiny, ROWS, grader=grader, max_tokens=2, device="cpu")
    assert figures["grade"] == 0.25
    run = rushlight.train(tiny, ROWS[4:], "run", val_data=ROWS[:4], grader=grader, **QUICK)
    assert run.summary["selected"]["grade"] == 0.75
    longer = {"data": ROWS[4:], "val_data": ROWS[:4], "resume": True, **QUICK, "steps": 3}
    with pytest.raises(rushlight.Error, match="graded by a function"):
        rushlight.train(out=run, **longer)
    assert rushlight.train(out=run, grader=grader, **longer).summary["last_step"] == 3


def test_a_function_gives_the_rewards_of_grpo(tiny):
    lengths = []

    def grader(prompt, completion, row):
        lengths.append(len(completion.encode()))
        return lengths[-1]

    flags = {"task": "grpo", "generations": 4, "val_fraction": 0, **QUICK}
    run = rushlight.train(tiny, ROWS, "run", grader=grader, **flags)
    first = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
    assert (run.summary["task"], len(lengths)) == ("grpo", 16)
    assert first["reward"] == sum(lengths[:8]) / 8


def test_failures_have_the_commands_messages_and_leave_the_engine_usable(tiny):
    for changes, kind, message in [
        ({"shuffle": False}, ValueError, "did you mean no_shuffle"),
        ({"learning_rate": 1e-3}, ValueError, "the keywords are .*, lr,"),
        ({"data": [{"text": "a"}, ...]}, ValueError, "row 2: its type is ellipsis; give a dict"),
        ({"data": ["Who are you?"]}, ValueError, "give rows such as"),
        ({"lr": -1}, ValueError, "--lr"),
        ({"data": {"text": ["a"]}}, ValueError, "a dict for each row"),
        ({"data": [{"text": "a"}, {"text": object()}]}, ValueError, "data, row 2"),
        ({"data": "absent.csv"}, rushlight.Error, "absent.csv"),
        ({"memory": 1e-6}, MemoryError, "--memory"),
    ]:
        with pytest.raises(kind, match=message):
            rushlight.train(**{"model": tiny, "data": ROWS, "out": "run", **QUICK, **changes})
    for grader, cause in [
        (lambda *_: 1 / 0, ZeroDivisionError),
        (lambda *_: float("nan"), ValueError),
        (lambda *_: rushlight.evaluate(tiny, ROWS), rushlight.Error),
    ]:
        with pytest.raises(rushlight.Error, match="line 1: the grader raised") as raised:
            rushlight.evaluate(tiny, ROWS, grader=grader, max_tokens=1, device="cpu")
        assert isinstance(raised.value.__cause__, cause)
    assert rushlight.train(tiny, ROWS, "run", **QUICK).summary["status"] == "finished"


def test_an_interrupt_saves_while_other_threads_run(tiny):
    def interrupt():
        wait_for_steps("run")
        os.kill(os.getpid(), signal.SIGINT)

    flags = {**QUICK, "schedule": "constant", "warmup": 0, "val_fraction": 0}
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        rushlight.train(tiny, ROWS, "run", **flags | {"steps": 100_000})
    flags["steps"] = rushlight.Run(Path("run")).summary["last_step"] + 2
    resumed = rushlight.train(tiny, ROWS, "run", resume=True, **flags)
    assert weights(resumed) == weights(rushlight.train(tiny, ROWS, "unbroken", **flags))


def test_an_interrupt_ends_other_work_early(tiny):
    graded = []

    def grader(*_):
        graded.append(0)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        rushlight.evaluate(tiny, ROWS, grader=grader, max_tokens=1, device="cpu")
    assert len(graded) == 1
    threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        rushlight.predict(tiny, ROWS * 2000, batch=1, device="cpu")
    assert rushlight.evaluate(tiny, ROWS, device="cpu")["loss"] > 0


def test_the_command_has_its_own_statuses_and_signals(tiny):
    assert subprocess.run([COMMAND, "train", "--stepz"], check=False).returncode == 2
    arguments = command(tiny, "--out", "run", "--steps", "100000")
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        wait_for_steps("run")
        process.send_signal(signal.SIGINT)
        told = process.communicate()[1]
    assert process.returncode == 130 and "--resume" in told and "Traceback" not in told


def test_the_notebook_goes_from_chats_to_gguf(tiny, tmp_path):
    text = (Path(__file__).parents[2] / "examples/chats_to_gguf.ipynb").read_text()
    notebook = nbformat.reads(text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny)), 4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    shown = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert "\\r[====" in shown and "<iframe" in shown
    assert Path("tuned/model.gguf").read_bytes()[:4] == b"GGUF"
    assert "TEMPLATE" in Path("tuned/Modelfile").read_text()


def test_the_guides_programs_run(tiny):
    root = Path(__file__).parents[2]
    Path("examples").symlink_to(root / "examples")
    pages = [page.read_text() for page in root.glob("docs/guides/*.md")]
    programs = [rest.split("```")[0] for page in pages for rest in page.split("```python\n")[1:]]
    assert programs
    for program in programs:
        program = program.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny))
        subprocess.run([sys.executable, "-c", program], check=True)
