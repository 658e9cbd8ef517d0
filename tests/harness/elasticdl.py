"""The command line of ElasticDL's MNIST tutorial, with the built-in cnn for its Keras model."""


def tutorial_flags(training_data: object, validation_data: object) -> list[str]:
    return [
        "--image_name=elasticdl:mnist",
        "--model_zoo=model_zoo",
        "--model_def=cnn",
        f"--training_data={training_data}",
        f"--validation_data={validation_data}",
        "--num_epochs=2",
        "--master_resource_request=cpu=0.2,memory=1024Mi",
        "--master_resource_limit=cpu=1,memory=2048Mi",
        "--worker_resource_request=cpu=0.4,memory=1024Mi",
        "--worker_resource_limit=cpu=1,memory=2048Mi",
        "--ps_resource_request=cpu=0.2,memory=1024Mi",
        "--ps_resource_limit=cpu=1,memory=2048Mi",
        "--minibatch_size=64",
        "--num_minibatches_per_task=2",
        "--num_ps_pods=1",
        "--num_workers=1",
        "--evaluation_steps=50",
        "--grads_to_wait=1",
        "--job_name=test-mnist",
        "--log_level=INFO",
        "--image_pull_policy=Never",
        "--volume=host_path=/data,mount_path=/data",
        "--distribution_strategy=ParameterServerStrategy",
    ]
