"""`InvalidInput.argument` and `.index` on every transport, and name suggestions."""

import pickle

import pytest

import lossd
from lossd._errors import build_unknown_name_error
from lossd._protocol.status import decode_error, encode_error
from lossd.v1.service_pb2 import Failure
from tests.service.callers import build_header, get_rpc_path, make_batch


@pytest.mark.parametrize("index", [None, (), (0,), (3, 1 << 40)])
@pytest.mark.parametrize("argument", [None, "labels"])
def test_argument_and_index_survive_encoding_and_pickling(argument, index):
    message = encode_error(lossd.InvalidInput("text", argument, index)).SerializeToString()
    error = pickle.loads(pickle.dumps(decode_error(Failure.FromString(message))))
    assert (str(error), error.argument, error.index) == ("text", argument, index)


@pytest.mark.parametrize("method", ["evaluate", "gradient_check", "fit"])
def test_client_receives_argument(limited_server, connect, method):
    with connect(limited_server.address) as client, pytest.raises(lossd.InvalidInput) as raised:
        getattr(client, method)(*make_batch(), loss="unknown")
    assert (raised.value.argument, raised.value.index) == ("loss", None)


def test_unary_call_returns_failure_in_trailing_metadata(channel):
    request = build_header(*make_batch(), True, loss="unknown")
    call = channel.unary_unary(get_rpc_path("Evaluate")).future(request.SerializeToString())
    assert Failure.FromString(dict(call.trailing_metadata())["lossd-failure-bin"]).argument == "loss"


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [
        ("timout", "timeout"),
        ("ignore", "ignore_index"),
        ("smoothing", "label_smoothing"),
        ("Deadline", "timeout"),
        ("sharpness", None),
        ("epsilon", None),
        ("", None),
    ],
)
def test_suggestion_requires_close_spelling_or_synonym(name, suggestion):
    error = build_unknown_name_error(
        "the option", name, lossd.Options.__annotations__, {"deadline": "timeout"}
    )
    assert error.argument == name
    if suggestion:
        assert f"Did you mean {suggestion!r}?" in str(error)
    else:
        assert "Did you mean" not in str(error)
