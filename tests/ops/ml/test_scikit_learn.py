"""Models that scikit-learn has fitted give its own answers, compiled."""

import warnings

import numpy as np
import pytest

import octavo

skl2onnx = pytest.importorskip("skl2onnx")
from sklearn import ensemble, linear_model, pipeline, preprocessing, svm  # noqa: E402

X = np.random.default_rng(0).standard_normal((90, 5)).astype(np.float32)
TARGET = X[:, 0] * X[:, 1] + X[:, 2]
TWO, THREE = (TARGET > 0).astype(np.int64), np.array(["a", "b", "c"])[np.digitize(TARGET, [-1, 0])]


def run(estimator, y, **options):
    with warnings.catch_warnings(action="ignore"):
        estimator.fit(X, y)
        model = skl2onnx.to_onnx(estimator, X[:1], options=options)
    return octavo.InferenceSession(model, threads=1).run(None, {"X": X + 0.25})


@pytest.mark.parametrize("y", [TWO, THREE], ids=["two", "three"])
@pytest.mark.parametrize(
    "estimator",
    [
        ensemble.RandomForestClassifier(9, random_state=0),
        ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0),
        pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()),
        svm.SVC(probability=True, random_state=0),
    ],
    ids=["forest", "boosting", "logistic", "svc"],
)
def test_classifiers(estimator, y):
    labels, probabilities = run(estimator, y, zipmap=False)
    np.testing.assert_allclose(probabilities, estimator.predict_proba(X + 0.25), atol=1e-5)
    assert labels.tolist() == estimator.predict(X + 0.25).tolist()


@pytest.mark.parametrize(
    "estimator",
    [ensemble.GradientBoostingRegressor(n_estimators=5, random_state=0), svm.SVR(kernel="poly")],
    ids=["boosting", "svr"],
)
def test_regressors(estimator):
    (values,) = run(estimator, TARGET)
    np.testing.assert_allclose(values[:, 0], estimator.predict(X + 0.25), atol=1e-4)
