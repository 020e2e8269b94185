"""Each flag of a loss gives the result of the client's option, in one call and in slices."""

import numpy as np
import pytest

from lossd import Linear, SparseLabels, Teacher
from lossd_server.cli import slices

RNG = np.random.default_rng(0)
SCORES, LABELS = RNG.normal(size=(20, 3)), np.arange(20) % 3
ATTRIBUTES = np.eye(3)[LABELS]


def format_flags(options):
    return " ".join(
        f"--{name.replace('_', '-')} {','.join(map(str, np.ravel(value)))}" for name, value in options.items()
    )


@pytest.fixture(params=[1 << 20, 100], ids=["whole", "sliced"])
def assert_equals_client(command, local, monkeypatch, request):
    monkeypatch.setattr(slices, "SLICE_BYTES", request.param)

    def assert_equals_client(flags, scores, labels, **options):
        np.save("s.npy", scores)
        actual = command.run_json(f"eval s.npy l.npy --dzdx g.npy {flags}")
        expected = local.evaluate(scores, labels, gradient=True, **options)
        assert actual["loss"] == pytest.approx(expected.loss)
        np.testing.assert_allclose(np.load("g.npy"), expected.dzdx, atol=1e-12)
        return expected

    return assert_equals_client


OPTIONS = [
    (LABELS, {"temperature": 2, "softcap": 1.5, "z_loss": 0.1}),
    (LABELS, {"loss": "focal", "gamma": 0.5}),
    (ATTRIBUTES, {"loss": "binaryfocal", "gamma": 1, "alpha": 0.25}),
    (ATTRIBUTES, {"loss": "logistic", "pos_weight": [1.0, 2.0, 3.0]}),
    (ATTRIBUTES, {"loss": "logistic", "pos_weight": 2.0}),
]


@pytest.mark.parametrize(
    ("labels", "options"), [*OPTIONS, (RNG.dirichlet([1, 1, 1], 20), {"loss": "reversekl"})]
)
def test_eval_flags(assert_equals_client, labels, options):
    np.save("l.npy", labels)
    assert_equals_client(format_flags(options), np.asfortranarray(SCORES), labels, **options)


def test_pos_weight_of_dense_scores_is_per_attribute(assert_equals_client):
    scores, labels = RNG.normal(size=(2, 3, 4, 3)), RNG.integers(2, size=(2, 3, 4, 3))
    np.save("l.npy", labels)
    pos_weight = np.reshape([1.0, 2, 3], (1, 3, 1, 1))
    assert_equals_client(
        "--loss logistic --pos-weight 1,2,3", scores, labels, loss="logistic", pos_weight=pos_weight
    )


def test_entropy_is_written(assert_equals_client):
    np.save("l.npy", LABELS)
    expected = assert_equals_client("--entropy e.npy", SCORES, LABELS, entropy=True)
    np.testing.assert_allclose(np.load("e.npy"), expected.entropy)


@pytest.mark.parametrize("count", [1, 2])
def test_sparse_labels(assert_equals_client, count):
    labels = SparseLabels(RNG.integers(3, size=(20, count)), RNG.random((20, count)))
    np.savetxt("i.csv", labels.indices, "%d", ",", header=",".join("ab"[:count]), comments="")
    np.save("l.npy", labels.probabilities)
    assert_equals_client("--loss kl --label-indices i.csv", SCORES, labels, loss="kl")


def test_teacher(assert_equals_client):
    student, teacher = (
        Linear(RNG.normal(size=(4, 3))),
        Teacher(RNG.normal(size=(20, 5)), Linear(RNG.normal(size=(4, 5))), 2),
    )
    student.save("student.safetensors")
    teacher.head.save("teacher.safetensors")
    np.save("l.npy", teacher.features)
    flags = "--loss kl --head student.safetensors --teacher teacher.safetensors --teacher-softcap 2"
    assert_equals_client(f"{flags} --matmul-precision high", SCORES, teacher, loss="kl", head=student)


@pytest.mark.parametrize(("labels", "options"), OPTIONS)
def test_fit_flags(command, local, labels, options):
    np.save("x.npy", SCORES)
    np.save("y.npy", labels)
    command.run_json(f"fit x.npy y.npy --epochs 2 --out h.safetensors {format_flags(options)}")
    assert Linear.load("h.safetensors") == local.fit(SCORES, labels, epochs=2, **options).head
