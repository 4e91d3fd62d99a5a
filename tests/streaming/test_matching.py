"""Which trainer's table feeds which served one."""

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

from tests.support.streaming import Mirror
from tierserve.common.errors import RequestError
from tierserve.streaming import Streamer

pytestmark = pytest.mark.filterwarnings("error:Some tables")


def nest(**children):
    return nn.ModuleDict(children)


def collection(name="users"):
    return EmbeddingBagCollection([EmbeddingBagConfig(9, 4, name, feature_names=["user"])])


def towers():
    return nest(emb=nn.Embedding(9, 4), user=nest(emb=nn.Embedding(9, 4)), film=nest(emb=nn.Embedding(9, 4)))


def resync(model, mirror, **options):
    for rows in mirror.rows.values():
        rows[:] = 0
    with Streamer(model, mirror, **options) as streamer:
        streamer.resync()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: nest(model=nest(model=model)),
        nn.DataParallel,
        lambda model: torch.compile(nest(net=model)),
        lambda model: nest(emb=model.emb, user=torch.compile(model.user), film=nest(module=model.film)),
    ],
)
def test_names_resolve_through_training_wrappers(wrap):
    model = towers()
    resync(wrap(model), mirror := Mirror.of(model))
    assert all(mirror.holds(name, model.get_submodule(name).weight) for name in mirror.tables)


def test_the_served_model_may_be_the_wrapped_one():
    model = towers()
    resync(model, mirror := Mirror.of(nest(scorer=model)))
    assert all(
        mirror.holds(f"scorer.{name}", model.get_submodule(name).weight) for name in ("emb", "user.emb")
    )


def test_a_torchrec_table_is_found_by_its_name_alone():
    trained = collection()
    resync(nest(trained=trained), mirror := Mirror.of(nest(served=collection())))
    assert mirror.holds("users", trained.embedding_bags.users.weight)


def test_two_candidates_are_an_error_until_one_is_ignored():
    model = nest(teacher=nest(users=nn.Embedding(9, 4)), student=nest(users=nn.Embedding(9, 4)))
    mirror = Mirror.of(model.student)
    with pytest.raises(RequestError, match="under 'teacher' or 'student'"):
        Streamer(model, mirror)
    resync(model, mirror, ignore=["teacher.*"])
    assert mirror.holds("users", model.student.users.weight)


def test_one_table_that_fits_two_served_ones_feeds_neither():
    model = towers()
    with pytest.raises(RequestError, match="under 'user' or 'film'"):
        Streamer(model.user, Mirror.of(nest(user=model.user, film=model.film)))


@pytest.mark.parametrize(
    ("trained", "keys", "message"),
    [
        (nest(users=nn.Embedding(9, 8)), None, "'users' has dim 8 in the trainer and 4 on the server"),
        (nest(users=nn.Embedding(8, 4)), None, "8 rows in the trainer and 9 on the server"),
        (nest(users=nn.Embedding(10, 4)), None, "10 rows in the trainer and 9 on the server"),
        (nest(users=nn.Embedding(21, 4)), {"rule": "exact", "capacity": 20}, "with room for 20"),
        (nest(users=nn.Embedding(9, 4)), {"rule": "mch", "capacity": 9}, "'mch' rule on the server"),
        (nest(user=nn.Embedding(9, 4)), None, "trainer's 'user'. Did you mean 'users'"),
        (nest(users=nn.Embedding(9, 4, device="meta")), None, "meta device"),
        (nest(users=nn.utils.parametrizations.weight_norm(nn.Embedding(9, 4))), None, "computed"),
        (nn.Linear(2, 2), None, "nothing to stream"),
    ],
)
def test_a_mismatch_is_an_error_at_the_start(trained, keys, message):
    with pytest.raises(RequestError, match=message):
        Streamer(trained, Mirror.of(nest(users=nn.Embedding(9, 4)), keys))
    assert not any(module._forward_hooks for module in trained.modules())


def test_tables_that_stay_behind_get_one_warning():
    model = towers()
    mirror = Mirror.of(nest(**model, extra=nn.Embedding(9, 4)))
    mirror.tables["emb"]["writable"] = mirror.tables["user.emb"]["writable"] = False
    with pytest.warns(
        UserWarning, match=r"can't write 'emb', 'user\.emb'; the trainer has no 'extra'"
    ) as said:
        resync(model, mirror)
    assert len(said) == 1
    assert [name for name in mirror.tables if mirror.sent(name)] == ["film.emb"]
