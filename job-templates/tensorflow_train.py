"""Fits a line with ParameterServerStrategy. Each role learns which it is from TF_CONFIG."""

import os
from typing import Any

import tensorflow as tf

DIRECTORY = os.environ["SGANG_CHECKPOINT_DIR"]


def coordinate(resolver: Any) -> None:
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        slope, steps = tf.Variable(0.0), tf.Variable(0)
    saver = tf.train.CheckpointManager(tf.train.Checkpoint(slope=slope), DIRECTORY, max_to_keep=2)
    saver.restore_or_initialize()

    def step() -> None:
        x = tf.random.normal([32])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((slope * x - 3 * x) ** 2)
        slope.assign_sub(0.1 * tape.gradient(loss, slope), use_locking=True)
        steps.assign_add(1, use_locking=True)

    traced = tf.function(step)
    for _ in range(100):
        coordinator.schedule(traced)
    coordinator.join()
    saver.save()
    print(f"the workers' steps add up to {steps.numpy()} on {steps.device}")
    print(f"slope {slope.numpy():.2f}")


def evaluate() -> None:
    print("the evaluator waits for checkpoints", flush=True)
    slope = tf.Variable(0.0)
    for path in tf.train.checkpoints_iterator(DIRECTORY):
        tf.train.Checkpoint(slope=slope).restore(path).expect_partial()
        print(f"{path} is off by {abs(slope.numpy() - 3):.4f}", flush=True)


def main() -> None:
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if resolver.task_type == "chief":
        coordinate(resolver)
    elif resolver.task_type == "evaluator":
        evaluate()
    else:
        cluster = resolver.cluster_spec()
        tf.distribute.Server(cluster, resolver.task_type, resolver.task_id, "grpc").join()


if __name__ == "__main__":
    main()
