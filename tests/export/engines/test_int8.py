import numpy as np
import onnx
import torch
from torch import nn

from tierserve.export import export
from tierserve.export.placement.options import PlacementOptions
from tierserve.export.reshard import reshard
from tierserve.serving import Predictor
from tierserve.serving.settings import Settings


class Wide(nn.Module):
    """Large layers on signed rows, on rows after a ReLU, and on a batch of sequences."""

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(50, 128)
        self.each = nn.Linear(128, 128, bias=False)
        self.top = nn.Sequential(
            nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 1)
        )

    def forward(self, history, gain):
        return self.top(self.each(self.items(history)).sum(1) * gain)


def test_an_int8_dense_part_is_close_reported_and_blind_to_its_neighbours(tmp_path):
    torch.manual_seed(0)
    model, history, gain = Wide().eval(), torch.randint(50, (40, 3)), torch.rand(40, 1)
    gain[0] = 0
    report = export(model, (history[:4], gain[:4]), tmp_path, dtype="fp32", format="onnx-int8")
    assert 0 < report.score_difference < 0.01
    assert any("int8 dense part" in note for note in report.manifest.notes)
    step = report.manifest.entries["main"].submodules[0].steps[-1]
    graph = onnx.load(tmp_path / "files" / step.files[step.engine].name).graph
    assert sum(node.op_type == "MatMulIntegerToFloat" for node in graph.node) == 3
    assert step.files[step.engine].size < step.files["onnx"].size / 3

    def scores(count, loud=1):
        with Predictor(tmp_path) as predictor:
            inputs = {"history": history[:count], "gain": torch.cat([gain[:5], gain[5:count] * loud])}
            return predictor.predict(inputs).outputs["output"]

    together = scores(40)
    np.testing.assert_allclose(together, model(history, gain).detach(), atol=0.01)
    np.testing.assert_allclose(scores(40, loud=1000)[:5], together[:5], atol=1e-7)
    np.testing.assert_allclose(scores(5), together[:5], atol=1e-7)
    reshard(Settings(str(tmp_path)), PlacementOptions(placement="ssd"))
    np.testing.assert_array_equal(scores(40), together)

    def int8_notes(format):
        manifest, _ = reshard(Settings(str(tmp_path)), PlacementOptions(), format)
        return [note for note in manifest.notes if "int8 dense part" in note]

    assert len(int8_notes(None)) == 1
    assert int8_notes("torch") == []
    assert len(int8_notes("onnx-int8")) == 1
