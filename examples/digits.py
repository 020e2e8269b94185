"""Trains a two-layer NumPy network on handwritten digits, with every loss and gradient from a server.

make demo
"""

import numpy as np
from digits_dataset import Digits, load_digit_splits
from server_utils import run_server

import lossd

EPOCH_COUNT, BATCH_SIZE, HIDDEN_SIZE, LEARNING_RATE = 20, 32, 128, 0.5


class Network:
    def __init__(self, rng: np.random.Generator) -> None:
        self.hidden_weight = rng.standard_normal((64, HIDDEN_SIZE), np.float32) / 8
        self.output_weight = np.zeros((HIDDEN_SIZE, 10), np.float32)

    def compute_logits(self, pixels: np.ndarray) -> np.ndarray:
        self.pixels, self.activations = pixels, np.maximum(pixels @ self.hidden_weight, 0)
        return self.activations @ self.output_weight

    def update_weights(self, dzdx: np.ndarray, learning_rate: float) -> None:
        """Backpropagates `dzdx`, the gradient for the latest logits, and takes one SGD step."""
        hidden_gradient = dzdx @ self.output_weight.T * (self.activations > 0)
        self.output_weight -= learning_rate * self.activations.T @ dzdx
        self.hidden_weight -= learning_rate * self.pixels.T @ hidden_gradient


def train_network(client: lossd.Client, digits: Digits) -> Network:
    rng = np.random.default_rng(0)
    network, sample_count = Network(rng), len(digits.labels)
    for epoch in range(EPOCH_COUNT):
        results = []
        for indices in np.array_split(rng.permutation(sample_count), sample_count // BATCH_SIZE):
            logits = network.compute_logits(digits.pixels[indices])
            result = client.evaluate(logits, digits.labels[indices], gradient=True, metrics=["classerror"])
            network.update_weights(result.dzdx, LEARNING_RATE * (1 - epoch / EPOCH_COUNT))
            results.append(result)
        total = sum(results)
        error = total.metrics["classerror"]
        print(f"epoch {epoch + 1:2}/{EPOCH_COUNT}  loss {total.loss:.4f}  error {error:6.2%}", flush=True)
    return network


def main() -> None:
    train_set, test_set = load_digit_splits()
    print("Starting lossd serve. The first run also compiles the kernels.", flush=True)
    with run_server() as address, lossd.Client(address) as client:
        print(f"Training on {len(train_set.labels)} digits, with the server at {address}")
        logits = train_network(client, train_set).compute_logits(test_set.pixels)
        result = client.evaluate(logits, test_set.labels, metrics=["classerror", "topkerror"])
        transport = {"shared_memory": "shared memory", "grpc": "gRPC"}[client.last_transport]
        info = client.info()
    print(f"Transport: {transport}")
    # The notes include the reason if shared memory is unavailable.
    print(f"Device: {'; '.join([*info.devices, *info.notes])}")
    top_1_error, top_5_error = result.metrics["classerror"], result.metrics["topkerror"]
    print(f"{result.count} test digits: top-1 error {top_1_error:.2%}, top-5 error {top_5_error:.2%}")


if __name__ == "__main__":
    main()
