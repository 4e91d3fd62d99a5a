"""What a user sees of an export: its progress, and the names of the values between its steps."""

import logging

import torch
from torch import nn

from tierserve.export import export, progress


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(10, 4)
        self.tower = nn.Sequential(nn.Linear(4, 4), nn.ReLU())

    def forward(self, item, other):
        first = self.tower(self.items(item))
        second = self.tower(self.items(other))
        scores, order = first.sort()
        return {"first": first, "second": second, "gate": first.sigmoid(), "scores": scores, "order": order}


def test_a_log_names_each_part_and_a_manifest_names_values_by_modules(tmp_path, caplog):
    torch.manual_seed(0)
    example = (torch.tensor([1, 2, 3]), torch.tensor([4, 5, 6]))
    with caplog.at_level(logging.INFO, "tierserve.progress"):
        report = export(Towers(), example, tmp_path / "model", format="torchscript")

    name, entry = next(iter(report.manifest.entries.items()))
    expected = [
        f"Capturing the graph: tracing '{name}'",
        f"Building '{name}': splitting into steps",
        f"Building '{name}': converting step 2 of 2 to torchscript",
        f"Building '{name}': verifying",
    ]
    assert [line for line in caplog.messages if line in expected] == expected
    assert entry.results == (
        "%tower.1.relu",
        "%tower.1.relu#2",
        "%sigmoid(tower.1)",
        "%sort(tower.1)[0]",
        "%sort(tower.1)[1]",
    )


def test_a_terminal_shows_the_part_that_is_running(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress.step("Building"):
        progress.part("verifying [all]")
        assert "verifying [all]" in capsys.readouterr().err
    progress.part("outside any step")
    assert "outside" not in capsys.readouterr().err
