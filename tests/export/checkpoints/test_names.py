import pytest
import torch

from tierserve.common.errors import ExportError
from tierserve.export.checkpoints import open_checkpoint

WANTED = {"sparse.users.weight": (4, 2), "top.weight": (1, 2)}


def state(value=1.0, rename="{}".format, wanted=WANTED):
    return {rename(name): torch.full(shape, value) for name, shape in wanted.items()}


def values(source, wanted=WANTED, **options):
    stored = open_checkpoint(source, wanted, **options)
    assert list(stored) == list(wanted)
    return {float(tensor.whole().mean()) for tensor in stored.values()}


RENAMES = [
    "{}".format,
    "module.{}".format,
    "model.model.{}".format,
    "_orig_mod.module.{}".format,
    lambda name: name.replace("top.", "top._orig_mod."),
    lambda name: "net." + name.replace("sparse.", "sparse.module."),
]


@pytest.mark.parametrize("in_model", RENAMES)
@pytest.mark.parametrize("in_checkpoint", RENAMES)
def test_wrappers_on_either_side(in_checkpoint, in_model):
    moments = state(2.0, lambda name: in_checkpoint(name) + ".exp_avg")
    source = {"state_dict": state(1.0, in_checkpoint), "optimizer": {"state": moments}, "step": 1}
    assert values(source, {in_model(name): shape for name, shape in WANTED.items()}) == {1.0}


@pytest.mark.parametrize("other", ["ema.", "module.", "ema._orig_mod."])
def test_several_matches_are_listed_and_chosen_from(other):
    source = state(1.0) | state(2.0, (other + "{}").format)
    with pytest.raises(ExportError, match=f"2 times, under the prefixes '', '{other}'.*--prefix"):
        values(source)
    assert values(source, prefix="") == {1.0}
    assert values(source, prefix=other) == values(source, prefix=other[:-1]) == {2.0}
    with pytest.raises(ExportError, match="none of the model's weights under the prefix 'best"):
        values(source, prefix="best")


def test_shapes_tell_a_student_from_its_teacher():
    teacher = state(2.0, wanted=dict.fromkeys(WANTED, (4, 8)))
    assert values({"teacher": teacher, "student": state(1.0)}) == {1.0}


def test_missing_and_misshapen_weights_are_all_named():
    source = {"model": {"sparse.users.weight": torch.ones(5, 2), "tops.weight": torch.ones(1, 2)}}
    message = r"users.weight has shape \(5, 2\) there and \(4, 2\).*top.weight is missing \(is it 'model.tops"
    with pytest.raises(ExportError, match=message):
        values(source)


def test_another_layer_of_the_same_shape_is_no_match():
    with pytest.raises(ExportError, match=r"none of the model's weights.*users\.weight.*items\.weight"):
        values({"items.weight": torch.ones(4, 2)}, {"users.weight": (4, 2)})


def test_a_submodule_that_is_really_called_module():
    wanted = {"a.weight": (1,), "a.module.weight": (1,)}
    stored = open_checkpoint({"a.weight": torch.ones(1), "a.module.weight": torch.zeros(1)}, wanted)
    assert [float(tensor.whole()) for tensor in stored.values()] == [1.0, 0.0]
    with pytest.raises(ExportError, match=r"a\.module\.weight is missing"):
        open_checkpoint({"a.weight": torch.ones(1)}, wanted)


def test_tied_weights_may_be_stored_once():
    wanted = WANTED | {"head.weight": (4, 2)}
    assert values(state(), wanted, tied=[("head.weight", "sparse.users.weight")]) == {1.0}
    with pytest.raises(ExportError, match=r"head\.weight is missing"):
        values(state(), wanted)
