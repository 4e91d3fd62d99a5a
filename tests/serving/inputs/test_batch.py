"""The checks of shapes, axes and limits, which are the same whichever form a request came in."""

import pytest

from tests.support.entries import entry_taking, feature
from tierserve.common.errors import LimitError, RequestError
from tierserve.serving.folder.manifest import Tensor
from tierserve.serving.inputs.batch import Parser
from tierserve.serving.messages import MAX_EXAMPLES, Query

FORMS = {
    "plain lists": lambda size: {"user": [[1]] * size},
    "bare ids": lambda size: {"user": [1] * size},
    "values and lengths": lambda size: {"user": {"values": [1] * size, "lengths": [1] * size}},
    "keyed": lambda size: {"sparse": {"keys": ["user"], "values": [1] * size, "lengths": [1] * size}},
    "records": lambda size: [{"user": 1}] * size,
}


@pytest.mark.parametrize("form", FORMS)
def test_no_form_escapes_the_checks_of_the_batch_size(form):
    parser = Parser(entry_taking(features=[feature("user")], ranges={"batch": (2, 3)}))
    assert parser.parse(Query(FORMS[form](3))).size == 3
    with pytest.raises(RequestError, match="has 4 examples, but the model takes 2 to 3"):
        parser.parse(Query(FORMS[form](4)))
    with pytest.raises(RequestError, match="has no examples"):
        parser.parse(Query(FORMS[form](0)))
    with pytest.raises(LimitError, match="over the limit of 100,000"):
        parser.parse(Query(FORMS[form](MAX_EXAMPLES + 1)))


@pytest.mark.parametrize("form", FORMS)
def test_no_form_escapes_a_fixed_number_of_ids(form):
    parser = Parser(entry_taking(features=[feature("user", ids=2)]))
    assert parser.parse(Query(FORMS[form](2))).size == 2
    with pytest.raises(RequestError, match="'user' has 3 ids, but must match the 2 of the model"):
        parser.parse(Query(FORMS[form](3)))


def test_inputs_must_agree_about_an_axis_that_they_share():
    ages = Tensor("ages", "float32", ("events",), "jagged", "history")
    parser = Parser(entry_taking([ages], [feature("history", ids="events")]))
    assert parser.parse(Query({"ages": [1, 2, 3], "history": [[5, 6], [7]]})).size == 2
    with pytest.raises(RequestError, match="'history' has 3 ids, but must match the 2 of 'ages'"):
        parser.parse(Query({"ages": [1, 2], "history": [[5, 6], [7]]}))


def test_a_shared_input_is_one_example_and_may_leave_out_its_axes_of_size_1():
    parser = Parser(entry_taking([Tensor("price", "float32", ("batch", 1), "example")], [feature("user")]))
    batch = parser.parse(Query({"user": [1, 2]}, shared={"price": 4}))
    assert (batch.size, batch.tensors["price"].tolist(), batch.shared) == (2, [[4]], {"price"})
    with pytest.raises(RequestError, match=r"'price' has shape \[2, 1\], but the model takes \[1\]"):
        parser.parse(Query({"user": [1, 2]}, shared={"price": [[4], [5]]}))
    with pytest.raises(RequestError, match="'user' is shared, so it takes one bag, not 2"):
        parser.parse(Query({"price": [4, 5]}, shared={"user": [[1], [2]]}))
