"""`lossd.sklearn.LinearClassifier` behaves as scikit-learn's own classifiers do."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import lossd
from lossd.sklearn import LinearClassifier
from tests.engine.problems import make_linear_dataset

X, INDICES = make_linear_dataset(300, 5, 3, bias=np.array([0, -1, -2]))
Y = np.array(["dog", "cat", "emu"])[INDICES]


@parametrize_with_checks(
    [
        LinearClassifier(),
        LinearClassifier(loss="logistic", class_weight="balanced"),
        LinearClassifier("squaredsvm"),
    ]
)
def test_scikit_learn_estimator_checks_pass(estimator, check):
    check(estimator)


@pytest.mark.parametrize("class_weight", [None, "balanced", {"cat": 5}])
@pytest.mark.parametrize(
    ("loss", "class_count", "factor"), [("softmaxlog", 3, 2), ("softmaxlog", 2, 1), ("logistic", 2, 2)]
)
def test_model_matches_logistic_regression(loss, class_count, factor, class_weight):
    features, labels = X[class_count > INDICES], Y[class_count > INDICES]
    weights = np.exp(features[:, 0])
    total = weights.sum() + (4 * weights[labels == "cat"].sum() if isinstance(class_weight, dict) else 0)
    actual = LinearClassifier(loss, l2=1 / (factor * total), class_weight=class_weight)
    expected = LogisticRegression(class_weight=class_weight, tol=1e-10, max_iter=1000)
    for model in (actual, expected):
        model.fit(features, labels, sample_weight=weights)
    np.testing.assert_array_equal(actual.classes_, expected.classes_)
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-4)
    np.testing.assert_allclose(actual.decision_function(X), expected.decision_function(X), atol=1e-3)
    np.testing.assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize("loss", ["svm", "mshinge", "hinge"])
def test_margin_losses_classify_without_probabilities(loss):
    classifier = LinearClassifier(loss).fit(X, Y)
    assert classifier.score(X, Y) > LogisticRegression().fit(X, Y).score(X, Y) - 0.03
    assert not hasattr(classifier, "predict_proba")


def test_head_has_the_names_and_predicts_the_same(local):
    frame = pd.DataFrame(X, columns=list("abcde"))
    classifier = LinearClassifier().fit(frame, Y)
    indices = local.predict(frame[list("edcba")], head=classifier.head_).indices[:, 0]
    assert [classifier.head_.class_names[index] for index in indices] == classifier.predict(frame).tolist()


@pytest.mark.parametrize(
    ("parameters", "labels", "message"),
    [
        ({}, np.zeros(300), "y has 1 class"),
        ({"class_weight": {"cat": 0, "dog": 0}}, Y, "y has 1 class"),
        ({"client": "localhost:1"}, Y, "client is 'localhost:1'"),
        ({"loss": "softmaxlg"}, Y, "Did you mean 'softmaxlog'"),
        ({"l2": -1}, Y, "l2 is -1"),
    ],
)
def test_invalid_input_raises_value_error(parameters, labels, message):
    with pytest.raises(ValueError, match=message):
        LinearClassifier(**parameters).fit(X, labels)


def search_penalty(client):
    pipeline = make_pipeline(StandardScaler(), LinearClassifier(client=client))
    grid = {"linearclassifier__l2": [100, 1e-3]}
    return GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise").fit(X, Y)


@pytest.mark.slow
def test_parallel_grid_search_runs_locally():
    assert search_penalty(None).best_params_ == {"linearclassifier__l2": 1e-3}


@pytest.mark.slow
def test_token_reaches_search_workers_but_not_a_saved_model(tmp_path):
    from tests.servers import run_server

    token = "secret-token"
    (tmp_path / "tokens").write_text(token)
    with (
        run_server("--token-file", tmp_path / "tokens") as server,
        lossd.Client(server.address, token=token) as client,
    ):
        model = search_penalty(client).best_estimator_
        saved = pickle.dumps(model)
        assert copy.deepcopy(model).fit(X, Y)[-1].l2 == 1e-3
    assert token.encode() not in saved
    np.testing.assert_array_equal(pickle.loads(saved).predict(X), model.predict(X))
