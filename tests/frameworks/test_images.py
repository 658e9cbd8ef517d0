"""Images under the real Apptainer, and under enroot where the machine has it.

The sandbox hides the cgroups, so enroot must be installed without its hook 10-cgroups.sh.
"""

import gzip
import hashlib
import io
import json
import os
import re
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

from harness.cluster import Cluster
from harness.manifests import job as job_manifest
from harness.manifests import pods, write
from harness.paths import SGANG
from harness.servers import Store, files_holding, login_address, serve, spy_on
from harness.trials import PROGRAMS
from harness.workspace import wait_for

TOOLS = Path(os.environ["SGANG_ENVIRONMENTS"]) / "apptainer/bin"
PASSWORD = "of-the-registry"
BCRYPTED = "$2b$04$zMBbE5bFXqwPciLasSCRluBKPHe6BYaGpXF/xwTh3EEApOmX.6txS"
LOGIN = {"username": {"value": "me"}, "password": {"value": PASSWORD}}
VARIABLES = ["PATH=/opt/bin:/bin", "WHO=the-image", "OWN=its-own", "PYTHONPATH=/app"]
TWO_NODES = {"worker": {"nodes": 2, "per_node": 2}}


def write_image(cluster):
    """BusyBox, with an entry point and a stand-in for Python. Gives its manifest."""
    root = cluster.path / "root"
    cluster.write_program("root/app/main", '#!/bin/sh\necho "entry in $PWD with [$1] [$2] $WHO"\n')
    cluster.write_program("root/opt/bin/python", '#!/bin/sh\necho "python $* as $RANK"\n')
    cluster.write_program("root/app/of_the_image.py", "")
    # All that a Python from conda-forge needs of a system.
    for name in ("c.so.6", "m.so.6", "dl.so.2", "pthread.so.0", "rt.so.1", "util.so.1"):
        (root / "lib").mkdir(exist_ok=True)
        shutil.copy(f"/lib/x86_64-linux-gnu/lib{name}", root / "lib")
    (root / "lib64").mkdir()
    shutil.copy("/lib64/ld-linux-x86-64.so.2", root / "lib64")
    (root / "bin").mkdir()
    shutil.copy("/bin/busybox", root / "bin")
    for name in set(cluster.run("/bin/busybox", "--list").out.split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")
    for name in ("passwd", "group"):
        cluster.write_program(f"root/etc/{name}", "")
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        archive.add(root, ".")

    blobs = cluster.path / "oci/blobs/sha256"
    blobs.mkdir(parents=True)

    def blob(kind, content):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(content).hexdigest()
        (blobs / digest).write_bytes(content)
        kind = f"application/vnd.docker.{kind}"
        return {"mediaType": kind, "digest": f"sha256:{digest}", "size": len(content)}

    settings = {
        "Env": VARIABLES,
        "Entrypoint": ["/app/main"],
        "Cmd": ["default"],
        "WorkingDir": "/app",
    }
    files = {
        "type": "layers",
        "diff_ids": [blob("image.rootfs.diff.tar", layer.getvalue())["digest"]],
    }
    config = {"architecture": "amd64", "os": "linux", "config": settings, "rootfs": files}
    return {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": blob("container.image.v1+json", config),
        "layers": [blob("image.rootfs.diff.tar.gzip", gzip.compress(layer.getvalue(), 1))],
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{os.environ['PATH']}:{TOOLS}")
        patch.setenv("no_proxy", "*")
        patch.setenv("APPTAINER_NO_HTTPS", "true")
        sandbox = Cluster(tmp_path_factory.mktemp("images"), "--nodes", 3)
    with sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def pushed(cluster):
    """The image's name, in a registry that asks for a password."""
    manifest = write_image(cluster)
    cluster.write_program("htpasswd", f"me:{BCRYPTED}\n")
    settings = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(cluster.path / "registry")}},
        "http": {"addr": ":5000"},
        "auth": {"htpasswd": {"realm": "test", "path": str(cluster.path / "htpasswd")}},
    }
    cluster.write_program("registry.yaml", json.dumps(settings))
    serve(cluster, 5000, "docker-registry", "serve", "registry.yaml")
    host = f"{login_address(cluster)}:5000"
    curl = ("curl", "--silent", "--fail", "--user", f"me:{PASSWORD}")
    for part in (manifest["config"], *manifest["layers"]):
        start = ("-XPOST", "-w%header{location}", f"{host}/v2/app/blobs/uploads/")
        place = cluster.run(*curl, *start).out + "&digest=" + part["digest"]
        cluster.run(*curl, "-T", "oci/blobs/" + part["digest"].replace(":", "/"), place)
    kind = f"-HContent-Type: {manifest['mediaType']}"
    cluster.run(*curl, "-XPUT", kind, "-d", json.dumps(manifest), f"{host}/v2/app/manifests/v1")
    return f"{host}/app:v1"


@pytest.fixture(params=["apptainer", "pyxis"])
def image(request, cluster, pushed):
    if request.param == "apptainer":
        return {"uri": pushed, **LOGIN}
    if not shutil.which("enroot"):
        pytest.skip("enroot, which pyxis runs, is in neither Debian nor conda-forge")
    # In enroot's own format, since its import needs helpers with file capabilities.
    cluster.write_program("root/etc/environment", "\n".join(VARIABLES) + "\n")
    start = 'cd "/app" || exit 1\n[ $# = 0 ] && set default\nexec /app/main "$@"\n'
    cluster.write_program("root/etc/rc", start)
    cluster.write_program("root/etc/fstab", "")
    cluster.run(TOOLS / "mksquashfs", "root", "app.sqsh", "-noappend")
    return {"uri": "app.sqsh", "runtime": "pyxis"}


def submit(cluster, status=0, environment=None, **job):
    file = cluster.write_job(**{"restart": {"policy": "never"}, **job})
    result = cluster.run("sgang", "submit", "--wait", file, status=status, env=environment)
    return result.out + result.err


def test_the_entry_point_runs_in_the_images_directory(cluster, image):
    roles = {"a": {}, "b": {"args": ["x y", "$(id) '"], "env": {"WHO": "`b`"}, "workdir": "/bin"}}
    output = submit(cluster, image=image, roles=roles)
    assert "[a-0] entry in /app with [default] [] the-image" in output
    assert "[b-0] entry in /bin with [x y] [$(id) '] `b`" in output


def test_a_launcher_that_runs_once_logs_in_to_the_image_on_each_node(cluster, image):
    probe = "test -x /app/main && echo $SLURMD_NODENAME has $OWN $LATE $(cat /ro/a -)"
    nodes = "$(echo $SLURM_NODELIST | tr , ' ')"
    login = f"#!/bin/sh\nfor node in {nodes}; do echo input | ssh -x $node '{probe}'; done\n"
    cluster.write_program("logins/mpirun", login)
    cluster.write_program("src/a", "volume ")
    output = submit(
        cluster,
        image=image,
        roles=TWO_NODES,
        volumes=["./src:/ro:ro"],
        command="echo start; export LATE=late; logins/mpirun -np 4 t",
    )
    assert len(set(re.findall(r"\[worker-0\] (n\d) has its-own late volume input", output))) == 2
    assert output.count("] start\n") == 1


def test_a_failed_rank_restarts_in_an_image_that_was_fetched_once(cluster, image):
    program = "enroot" if "runtime" in image else "apptainer"
    out = cluster.path / f"out, of:{program}"
    script = """set -e; test -x /app/main; test ! -e /usr/bin/sbatch; . code/probe
        [ $SGANG_RESTART_COUNT = 1 ] || { [ $RANK != 3 ] || exit 5; sleep 600; }
        torchrun $MORE train.py --lr 1 >/out/$RANK
        echo "$OWN $PATH $TOKEN $(cat /ro/a) $(cat code/a) $SLURMD_NODENAME" >>/out/$RANK"""
    cluster.write_program("src/a", "code")
    cluster.write_program("src/probe", "if touch /ro/x 2>&-; then exit 9; fi\n")
    submit(
        cluster,
        environment=spy_on(cluster, program),
        image=image,
        command=script,
        roles=TWO_NODES,
        restart={"max": 1},
        env={"MORE": "--nnodes 2 --nproc_per_node 2", "PATH": "/more:${PATH}"},
        secrets={"TOKEN": {"value": "two\nlines"}},
        code={"path": "src", "mount": "code"},
        volumes=[
            {"mount": "/out", "path": str(out)},
            {"mount": "/ro", "files": {"a": "conf"}, "read_only": True},
        ],
    )
    job = cluster.get()
    assert (job["restarts"], len({rank["node"] for rank in job["ranks"]})) == (1, 2)
    for rank in job["ranks"]:
        assert re.fullmatch(
            f"python -u train.py --lr 1 as {rank['index']}\n"
            f"its-own /more:/opt/bin:/bin[:a-z/]* two\nlines conf code {rank['node']}\n",
            (out / str(rank["index"])).read_text(),
        )
    calls = (cluster.path / "calls.txt").read_text()
    once = {"apptainer": ("apptainer pull", 1), "enroot": ("enroot create", 2)}[program]
    assert calls.count(once[0]) == once[1]
    assert PASSWORD not in calls
    assert "lines" not in calls
    assert files_holding(PASSWORD, cluster.path / "home") == []
    assert not Path(job["record"], "images").exists()


def test_the_warning_reaches_a_program_behind_a_shell(cluster, image):
    # It takes a while to save, and needs a file of the image's only at the end.
    saver = "trap 'sleep 1; cat /app/main; exit 75' USR2\n"
    saver += "touch ready; while :; do sleep 0.05; done"
    cluster.write_program("saver", saver)
    for name in ("ready", "saved"):
        (cluster.path / name).unlink(missing_ok=True)
    file = cluster.write_job(
        image=image, command="sh saver | grep entry >saved; exit", restart={"signal": "USR2"}
    )
    cluster.run("sgang", "submit", file)
    wait_for((cluster.path / "ready").exists, "the program", 120)
    # Slurm sends its own SIGTERM first, as it does at a preemption.
    cluster.run("scancel", cluster.get()["slurm_jobs"][-1])
    cluster.ended()
    assert "entry in" in (cluster.path / "saved").read_text()


def test_the_engine_loses_a_rank_in_an_image_and_ends_with_the_same_weights(cluster, image):
    file = cluster.write_train_job(
        worker={"replicas": {"min": 2, "max": 4}, "per_node": 2},
        train={"steps": 10**9, "reproducible": True},
        image=image,
    )
    cluster.run("sgang", "submit", "--fresh", file)
    before = cluster.training(4)
    assert {rank["transport"] for rank in before["ranks"]} == {"shm", "tcp"}
    cluster.kill(before["ranks"][1]["pid"])
    cluster.wait_until(lambda job: job["replacements"] == 1)
    cluster.training(4, before["step"])
    cluster.run("sgang", "cancel", "job")
    after = cluster.get()
    assert (after["restarts"], after["resumed_from"]) == (0, None)
    plain = cluster.write_train_job(train={"reproducible": True})
    assert cluster.export() == cluster.undisturbed(plain, after["saved_step"])


LOOP = """
import of_the_image, sgang, sgang.torch as hvd, sys, torch
if sys.argv[1] == "collectives":
    hvd.init()
    print("sum", hvd.allreduce(torch.ones(1), op=hvd.Sum).item())
else:
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run = sgang.Run(model, optimizer, torch.utils.data.DataLoader(torch.ones(8, 2), batch_size=4))
    for epoch in run.epochs(2):
        for x in run:
            optimizer.zero_grad()
            run.backward(model(x).mean())
            optimizer.step()
    print("trained")
"""


@pytest.mark.parametrize("way", ["loop", "collectives"])
def test_the_package_works_in_an_image_that_has_none_of_its_libraries(cluster, image, way):
    cluster.write_program("loop.py", LOOP)
    python = TOOLS.parents[1] / "pytorch"
    job = {"checkpoint": {"every": 2}} if way == "loop" else {"framework": "horovod"}
    output = submit(
        cluster,
        name=f"{way}-{len(image)}",
        image=image,
        command=[f"{python}/bin/python", "loop.py", way],
        volumes=[f"{python}:{python}:ro"],
        roles={"worker": {"nodes": 2}},
        **job,
    )
    assert output.count("sum 2.0" if way == "collectives" else "] trained") == 2


def test_a_loop_in_an_image_is_rescued(cluster, image):
    shutil.copy(PROGRAMS / "small.py", cluster.path)
    python = TOOLS.parents[1] / "pytorch"
    output = submit(
        cluster,
        name=f"rescued-{len(image)}",
        image=image,
        framework="pytorch",
        command=[
            f"{python}/bin/python",
            "small.py",
            "",
            "if (step, rank) == (6, 1 - 2 * attempt): die()",
        ],
        volumes=[f"{python}:{python}:ro"],
        roles={"worker": {"nodes": 2, "per_node": 1}},
        restart={"max": 1},
    )
    assert re.findall(r"worker-1\] first step (\d+)", output) == [str(n) for n in range(1, 13)]
    assert len(set(re.findall(r"ends with .*", output))) == 1


def test_a_rank_keeps_the_gpu_driver(cluster, image):
    """A stand-in for it comes as each runtime brings the real one."""
    driver = cluster.write_program("driver/libcuda.so.1", "")
    hook = f'case "$*" in *--compute*) for root; do :; done; cp {driver} "$root/lib";; esac'
    cluster.write_program("driver/nvidia-container-cli", f"#!/bin/sh\n{hook}\n")
    env = {"CUDA_VISIBLE_DEVICES": "0", "NVIDIA_VISIBLE_DEVICES": "0", "LD_LIBRARY_PATH": "/own"}
    script = """echo "$LD_LIBRARY_PATH $PMIX_MCA_psec $PMIX_MCA_gds"; IFS=:
        for folder in $LD_LIBRARY_PATH /lib; do [ -e $folder/libcuda.so.1 ] && exit; done"""
    output = submit(
        cluster,
        environment=cluster.path_with("driver", TOOLS) | {"APPTAINER_CONTAINLIBS": str(driver)},
        image=image,
        command=script,
        env=env,
        srun={"mpi": "pmix"},
    )
    assert re.search(r"] /own\S* native hash", output)


def test_the_engine_has_the_libraries_that_it_opens_for_a_gpu(cluster, image):
    module = "/.sgang/lib/sgang/libsgang_cuda_compute.so"
    if not (SGANG.parents[1] / module.removeprefix("/.sgang/")).exists():
        pytest.skip("sgang was built without nvcc")
    cluster.write_program("own/libnccl.so.2", "")
    env = {"CUDA_VISIBLE_DEVICES": "0", "LD_LIBRARY_PATH": f"/in-the-image:{cluster.path}/own"}
    file = cluster.write_train_job("cuda", train={"steps": 10**9}, image=image, env=env)
    cluster.run("sgang", "submit", "--fresh", file)
    cluster.training(1, name="cuda")
    engine = cluster.run("pgrep", "-af", "^/.sgang/libexec/sgang/ld.so .*sgang-engine").out
    loader, option, path = engine.split()[1:4]
    assert "/in-the-image" in path.split(":")
    attach = ("sgang", "attach", "cuda", "--")
    assert "libcublasLt" in cluster.run(*attach, loader, option, path, "--list", module).out
    cluster.run(*attach, "sh", "-c", "ls /.sgang/host/*/libnccl.so.2")
    cluster.run("sgang", "delete", "cuda")


def test_an_image_that_is_built_here_runs_as_a_directory_and_as_a_file(cluster, pushed):
    cluster.run("apptainer", "build", "built.sif", "root")
    for path in ("root", "built.sif"):
        output = submit(cluster, image=path, command=["/app/main"], args=["a"], roles=TWO_NODES)
        assert output.count(f"entry in {cluster.path} with [a]") == 4


def test_attach_enters_the_ranks_container(cluster, image):
    cluster.write_program("set/mark", "volume\n")
    job = {"volumes": ["./set:/data:ro"], "command": "echo up; sleep 600; exit", "workdir": "/app"}
    cluster.run("sgang", "submit", cluster.write_job("inside", image=image, **job))
    wait_for(lambda: "] up" in cluster.logs("inside"), "the program", 120)
    cluster.wait_until(lambda job: job["state"] == "Running", "inside")
    script = 'test -e /usr/bin/sbatch || echo "$OWN $SGANG_RANK $(pwd -P) $(cat /data/mark)"'
    attach = ("sgang", "attach", "inside")
    assert cluster.run(*attach, stdin=script).out == "its-own 0 /app volume\n"
    assert cluster.run(*attach, "python", "x").out.startswith("python x")
    cluster.run("sgang", "delete", "inside")


def test_tensorboard_is_the_images_where_the_host_has_none(cluster, pushed):
    # The image's Python is the tests' own, with the libraries that it needs.
    cluster.write_program("root/opt/bin/python3", f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    cluster.write_program("root/.singularity.d/env/10-path.sh", "export PATH=/opt/bin:/bin\n")
    cluster.run("apptainer", "build", "board.sif", "root")
    cluster.write_program("bare/python3", "#!/bin/sh\nexit 1\n")
    binds = {"/usr", "/lib", "/lib64", sys.prefix, sys.base_prefix}
    job = cluster.write_train_job(
        "board",
        train={"steps": 10**9},
        checkpoint={"dir": "/out/ckpt"},
        volumes=["./board:/out"],
        image={"uri": "board.sif", "args": ["--bind=" + ",".join(sorted(binds))]},
        tensorboard=True,
    )
    cluster.run(
        "sgang", "submit", job, env={"PATH": f"{cluster.path}/bare:{SGANG.parent}:/usr/bin:{TOOLS}"}
    )
    cluster.training(1, name="board")
    board = cluster.wait_until(lambda job: any(job["tensorboard"].values()), "board", 120)[
        "tensorboard"
    ]
    assert board["error"] is None, cluster.logs("board")
    assert "the host has no tensorboard, so python3 in" in cluster.logs("board")
    tags = ("curl", "--silent", board["url"] + "data/plugin/scalars/tags")
    wait_for(lambda: "train/loss" in cluster.run(*tags).out, "the loss", interval=0.5)
    cluster.run("sgang", "delete", "board")
    servers = ("pgrep", "-f", "tensorboard_server")
    wait_for(lambda: cluster.run(*servers, status=None).status == 1, "TensorBoard to end")


def test_a_pod_may_write_into_its_image_and_leaves_it_as_it_was(cluster, pushed):
    # More than --writable-tmpfs would hold.
    script = "test ! -e /app/set && head -c 70000000 /dev/zero >/app/set && pwd && "
    script += "exit $((1 - SGANG_RESTART_COUNT))"
    role = pods(2, "OnFailure", image=pushed.replace("/", "#"), command=["sh", "-c", script])
    role["template"]["spec"]["containers"][0]["workingDir"] = "/new/place"
    file = write(cluster, job_manifest("TFJob", {"Worker": role}, successPolicy="AllWorkers"))
    login = [f"--set=image.{key}={json.dumps(value)}" for key, value in LOGIN.items()]
    words = ("sgang", "submit", "--wait", file, *login, "--set=env.HOME=/root")
    assert "[worker-1] /new/place" in cluster.run(*words, env=spy_on(cluster, "apptainer")).out
    assert "--no-home" in (cluster.path / "calls.txt").read_text()
    assert cluster.get()["restarts"] == 1
    layers = ("srun", "-N3", "find", "/tmp", "-name", "layer")
    wait_for(lambda: cluster.run(*layers, status=None).out == "", "the overlays to go")


def test_init_containers_run_in_their_image_and_the_program_on_the_host(cluster, pushed):
    mounts = [{"name": "space", "mountPath": "/space"}]
    first = [
        {"name": "entry", "image": pushed, "args": ["$HOME"]},
        {"name": "fill", "image": pushed, "command": ["sh", "-c", "echo $OWN $PWD > /space/a"]},
    ]
    first[1]["volumeMounts"] = mounts
    pod = {"initContainers": first, "volumes": [{"name": "space", "emptyDir": {}}]}
    role = pods(
        2, pod=pod, command=["sh", "-c", "echo $(cat /space/a) [$OWN]"], volumeMounts=mounts
    )
    file = write(cluster, job_manifest("PyTorchJob", {"Worker": role}))
    login = [f"--set=node_setup.entry.image.{key}={json.dumps(one)}" for key, one in LOGIN.items()]
    result = cluster.run("sgang", "submit", "--wait", "--fresh", file, *login)
    assert cluster.logs().count("entry in /app with [$HOME] [] the-image") == 2
    assert result.out.count("its-own /app []") == 2


def test_a_wrong_password_fails_the_job_once(cluster, pushed):
    image = {"uri": pushed, **LOGIN, "password": {"value": "not-the-one"}}
    output = submit(cluster, 1, image=image, restart={"max": 3})
    assert "cannot fetch docker://" in output
    assert "not-the-one" not in output
    assert cluster.get()["restarts"] == 0


def test_a_bucket_whose_server_checks_signatures_is_mounted_in_an_image(cluster, image):
    port = 9000 + len(image)
    (cluster.path / f"s3-{port}/runs").mkdir(parents=True)
    server = (TOOLS / "rclone", "serve", "s3", f"--addr=:{port}", "--auth-key=the-id,the-right-key")
    serve(cluster, port, *server, f"s3-{port}")
    store = Store(cluster, port, "the-id", "the-right-key")
    store.write("runs/a", "in")
    volume = {"mount": "/data", "bucket": "runs", "endpoint": store.endpoint}
    volume |= {"access_key": {"value": "the-id"}, "secret_key": "${KEY}"}
    job = {"image": image, "command": "cp /data/a /data/b", "volumes": [volume]}
    assert "SignatureDoesNotMatch" in submit(cluster, 1, {"KEY": "wrong"}, **job)
    submit(cluster, 0, {"KEY": "the-right-key"}, **job)
    assert store.rclone("cat", "runs/b") == "in"
