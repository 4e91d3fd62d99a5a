import numpy as np
import pytest

from tierserve.common.errors import RequestError
from tierserve.serving.inputs.values import to_ids

FORMS = {"an array": np.array, "a list of scalars": list}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("kind", "first_rounded"), [(np.float16, 2049), (np.float32, 2**24 + 1), (np.float64, 2**53 + 1)]
)
def test_an_id_that_a_float_may_have_rounded_is_refused(form, kind, first_rounded):
    for sign in (1, -1):
        with pytest.raises(RequestError, match="too large to be exact"):
            to_ids(FORMS[form]([kind(sign * first_rounded)]), "user")
        largest_exact = sign * (first_rounded - 2)
        assert to_ids(FORMS[form]([kind(largest_exact)]), "user").tolist() == [largest_exact]
