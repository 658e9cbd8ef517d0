"""What a pod brings along, what it cannot, and the messages about both."""

import base64
import copy
import json
import math
import random
import re
from fractions import Fraction

import pytest

from harness.manifests import (
    claim_of,
    job,
    limits,
    manifest,
    mounting,
    pods,
    translate,
    variables,
    volume_and_claim,
    write,
)
from harness.text import AWKWARD

PASSWORD = "s3cr3t-va1ue"


def worker(**fields):
    return job("TFJob", {"Worker": pods(**{"command": ["true"], **fields})})


def read(workspace, *documents):
    return translate(workspace, write(workspace, *documents))


def encoded(value):
    return base64.b64encode(value if isinstance(value, bytes) else value.encode()).decode()


def test_variables_are_replaced_as_the_kubelet_does(workspace):
    def kubelet(text, known):
        def replace(match):
            return "$" if match[0] == "$$" else known.get(match[1], match[0])

        return re.sub(r"\$\$|\$\(([^)]*)\)", replace, text)

    draw = random.Random(1)
    pieces = ["$", "$$", "(", ")", "{", "}", "$(A)", "$(B)", "$(Z)", "${A}", "A", *AWKWARD]
    texts = ["".join(draw.choices(pieces, k=draw.randint(1, 6))) for _ in range(400)]
    known = {"A": "a$(B)$", "B": "{a$(B)$}"}
    env = variables(A="a$(B)$", B="{$(A)}")
    rendered, _, warnings = read(workspace, worker(args=texts, env=env))
    words = [word.removeprefix("${}") for word in rendered["command"][1:]]
    assert words == [kubelet(t, known).replace("${", "$${") for t in texts]
    assert warnings == ""


def test_quantities_round_up_to_mebibytes(workspace):
    draw = random.Random(2)
    units = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "e6": 10**6, "Ki": 2**10, "Gi": 2**30}
    jobs, wanted = [], []
    for index in range(100):
        unit = draw.choice(list(units))
        number = f"{draw.randint(2**20, 2**36) / units[unit]:.3f}"
        wanted.append(math.ceil(Fraction(number) * units[unit] / 2**20))
        jobs.append(worker(resources=limits(memory=number + unit)))
        jobs[-1]["metadata"]["name"] = f"j{index}"
    script = workspace.run("sgang", "render", write(workspace, *jobs)).out
    assert [int(size) for size in re.findall(r"--mem-per-cpu=(\d+)M", script)] == wanted


def test_config_maps_and_secrets_from_another_file(workspace):
    def key(kind, name, key, **more):
        return {f"{kind}KeyRef": {"name": name, "key": key, **more}}

    env = variables(
        RATE=key("configMap", "settings", "rate"),
        TOKEN=key("secret", "hub", "token"),
        LATER=key("secret", "elsewhere", "key"),
        NONE=key("configMap", "absent", "x", optional=True),
        POD={"fieldRef": {"fieldPath": "metadata.name"}},
        CPUS={"resourceFieldRef": {"resource": "limits.cpu", "divisor": "1m"}},
        HEADER="Bearer $(TOKEN)",
    )
    sources = [{"configMap": {"name": "files"}}, {"secret": {"name": "hub"}}]
    fields = mounting("/etc/job", {"projected": {"sources": sources, "defaultMode": 256}})
    fields["pod"]["imagePullSecrets"] = [{"name": "pull"}]
    fields["envFrom"] = [{"prefix": "S_", "configMapRef": {"name": "settings"}}]
    main = worker(env=env, image="example.org/a/b", resources=limits(cpu=2), **fields)
    login = {"auths": {"https://example.org/v1/": {"auth": encoded(f"me:{PASSWORD}")}}}
    others = write(
        workspace,
        manifest("ConfigMap", "settings", data={"rate": "0.1"}),
        manifest("ConfigMap", "files", data={"a": "x\ny"}, binaryData={"b": encoded(b"\0\xff")}),
        manifest("Secret", "hub", type="Opaque", data={"token": encoded(PASSWORD)}),
        manifest("Secret", "pull", stringData={".dockerconfigjson": json.dumps(login)}),
        name="others.yaml",
    )
    rendered, script, warnings = translate(workspace, write(workspace, main), others)
    assert rendered["env"] == {
        "S_rate": "0.1",
        "RATE": "0.1",
        "POD": "job-${SGANG_ROLE}-${SGANG_ROLE_INDEX}",
        "CPUS": "2000",
        "HEADER": "Bearer ${TOKEN}",
    }
    assert rendered["secrets"] == {"TOKEN": {"env": "HUB_TOKEN"}, "LATER": {"env": "ELSEWHERE_KEY"}}
    files = {"a": "x\ny", "b": {"hex": "00ff"}, "token": {"env": "HUB_TOKEN"}}
    volume = {"mount": "/etc/job", "files": files, "mode": "0400", "read_only": True}
    assert rendered["volumes"] == [volume]
    assert "export REGISTRY_USERNAME, REGISTRY_PASSWORD, HUB_TOKEN\n" in warnings
    assert "comes from $ELSEWHERE_KEY" in warnings
    assert PASSWORD not in script + warnings + (workspace.path / "native.yaml").read_text()


NAS = {"server": "files.example.org", "path": "/sets"}
OSS = {"bucket": "runs", "url": "oss.example.org", "akId": "id", "akSecret": PASSWORD}
EXPORT = {"nfs": "files.example.org:/sets"}
BUCKET = {
    "bucket": "runs",
    "endpoint": "oss.example.org",
    "access_key": {"env": "SET_VOLUME_ACCESS_KEY"},
    "secret_key": {"env": "SET_VOLUME_SECRET_KEY"},
}


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ({"hostPath": {"path": "/srv/set"}}, {"path": "/srv/set"}),
        ({"nfs": NAS}, EXPORT),
        ({"flexVolume": {"driver": "alicloud/nas", "options": {**NAS, "vers": "4.0"}}}, EXPORT),
        ({"flexVolume": {"driver": "alicloud/oss", "options": OSS}}, BUCKET),
        ({"csi": {"driver": "ossplugin.csi.alibabacloud.com", "volumeAttributes": OSS}}, BUCKET),
        ({"csi": {"driver": "other.example.org"}}, {}),
        ({"cephfs": {"monitors": ["a"]}}, {}),
    ],
)
def test_a_claim_leads_to_its_volume(workspace, source, wanted):
    volume, claim = volume_and_claim("set", **source)
    decoy, _ = volume_and_claim("other", hostPath={"path": "/wrong"})
    files = [
        write(workspace, claim, name="claim.yaml"),
        write(workspace, worker(**mounting("/data", claim_of("set"), subPath="a", readOnly=True))),
        write(workspace, decoy, volume, name="volumes.yaml"),
    ]
    rendered, script, warnings = translate(workspace, *files)
    mount = {"name": "set", "mount": "/data", "sub_path": "a", "read_only": True}
    assert rendered["volumes"] == [{**mount, **wanted}]
    assert 'no job uses the PersistentVolume "other-volume"' in warnings
    assert PASSWORD not in script + warnings + (workspace.path / "native.yaml").read_text()


def test_claims_bind_to_the_smallest_free_volume_also_for_a_native_job(workspace):
    def volume(name, size, **more):
        spec = {"capacity": {"storage": size}, "hostPath": {"path": f"/{name}"}, **more}
        return manifest("PersistentVolume", name, spec=spec)

    def claim(name, **more):
        spec = {"resources": {"requests": {"storage": "2Gi"}}, **more}
        return manifest("PersistentVolumeClaim", name, spec=spec)

    storage = write(
        workspace,
        *(volume("tiny", "1Gi"), volume("large", "1Ti"), volume("small", "2Gi")),
        volume("fast", "2Gi", storageClassName="fast"),
        *(claim("a"), claim("b"), claim("c"), claim("d", volumeName="fast")),
    )
    native = workspace.write_job(command="true", volumes=[f"{name}:/{name}" for name in "abcd"])
    rendered, _, warnings = translate(workspace, native, storage)
    assert [one.get("path") for one in rendered["volumes"]] == ["/small", "/large", None, "/fast"]
    assert "no free PersistentVolume in these files" in warnings
    listed = json.loads(workspace.run("sgang", "data", "list", "--json", storage).out)
    sources = {one["name"]: one["source"] for one in listed}
    assert sources == {"a": "/small", "b": "/large", "d": "/fast", "tiny": "/tiny"}
    assert workspace.run("sgang", "validate", storage).out == "manifest.yaml: valid\n"
    assert "there is no job here" in workspace.run("sgang", "submit", storage, status=2).err


def test_a_files_own_mode_counts_and_a_variable_is_not_dropped(workspace):
    def mounted(*modes):
        items = [{"key": "a-b", "path": f"f{mode}", "mode": mode} for mode in modes]
        return worker(**mounting("/c", {"configMap": {"name": "c", "items": items}}))

    data = manifest("ConfigMap", "c", data={"a-b": "1"})
    assert read(workspace, mounted(0o500), data)[0]["volumes"][0]["mode"] == "0500"
    for document, cause in (
        (mounted(0o500, 0o644), "have one mode"),
        (worker(envFrom=[{"configMapRef": {"name": "c"}}]), 'envFrom would set "a-b"'),
    ):
        file = write(workspace, document, data)
        assert cause in workspace.run("sgang", "validate", file, status=2).err


def test_each_idle_field_is_named_at_its_line(workspace):
    pod = {"nodeSelector": {"a": "b"}, "restartPolicy": "Always", "tolerations": []}
    main = worker(pod=pod, imagePullPolicy="Always", ports=[{"containerPort": 2222}])
    main["metadata"]["namespace"] = "lab"
    main["spec"]["runPolicy"] = {"cleanPodPolicy": "All"}
    _, _, warnings = read(workspace, main, manifest("Service", "board"))
    lines = (workspace.path / "manifest.yaml").read_text().splitlines()
    found = re.findall(r"^manifest.yaml:(\d+):\d+: warning: (?:this )?(\w+) is ig", warnings, re.M)
    assert all(name in lines[int(line) - 1] for line, name in found)
    assert " ".join(sorted(name for _, name in found)) == (
        "Service cleanPodPolicy imagePullPolicy namespace nodeSelector ports restartPolicy"
    )


STARS = "apiVersion: v1\nkind: PersistentVolume\nspec:\n  flexVolume:\n    options:\n      akId: "
DOUBLING = variables(V0="x" * 100, **{f"V{i + 1}": f"$(V{i})$(V{i})" for i in range(60)})


@pytest.mark.parametrize(
    ("document", "marker", "cause"),
    [
        (STARS + "***", "akId", 'the value of "akId" starts with *, which makes it an alias'),
        (STARS + f"*{PASSWORD}", "akId", "put text that starts with * in quotes"),
        ("apiVersion:\u00a0v1\nkind: Secret", "apiVersion", "a no-break space follows"),
        ("kind: TFJob\nmetadata:\n  name: {{ .Release.Name }}", "{{", "this is a template"),
        (worker(pod={"initContainers": [{"name": "a"}]}), "{", "needs an image or a command"),
        (worker(pod={"containers": [{"name": "a"}, {"name": "b"}]}), "{", 'second container, "b"'),
        (worker(comand=["a"]), "comand", 'did you mean "command"?'),
        (worker(command="python a.py"), "command", "must be a list"),
        (worker(restart="Sometimes"), "Sometimes", "restartPolicy cannot be"),
        (worker(resources=limits(memory="512m")), "512m", "m is thousandths"),
        (worker(resources=limits(memory="4GB")), "4GB", "as Kubernetes writes it"),
        (worker(resources={"limits": {"google.com/tpu": 4}}), "tpu", "Slurm has no resource"),
        (worker(volumeMounts=[{"name": "x", "mountPath": "/x"}]), '"x"', "has no volume"),
        (worker(**mounting("/x", {"gitRepo": {"repository": "r"}})), "gitRepo", "no such volume"),
        (worker(envFrom=[{"configMapRef": {"name": "c"}}]), '"c"', "no file has the ConfigMap"),
        (worker(env=DOUBLING), "V1", "more than the limit"),
        (job("TFJob", {"Chief": pods(2, command=["a"])}), "Chief", "takes one chief"),
        (job("TFJob", {"Workers": pods()}), "Workers", 'did you mean "worker"?'),
        (job("TFJob", {"Worker": pods()}, "v9"), "v9", "apiVersion must be"),
        (job("MPIJob", {"Worker": pods()}), "spec", "needs a Launcher"),
        (manifest("XGBoostJob", "x"), "XGBoostJob", "sgang cannot run"),
        (manifest("Secret", "s", data={"k": PASSWORD + "!"}), '"k"', "is not base64"),
        (manifest("Secret", "s", stringData=PASSWORD), "stringData", "must be a map"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_refusal_names_its_line_and_cause(workspace, document, marker, cause):
    error = workspace.run("sgang", "validate", write(workspace, document), status=2).err
    line = int(error.splitlines()[-1].split(":")[1])
    assert marker in (workspace.path / "manifest.yaml").read_text().splitlines()[line - 1]
    assert cause in error
    assert PASSWORD not in error


def test_no_damaged_manifest_does_worse_than_a_message(workspace):
    def places(value):
        for key in range(len(value)) if isinstance(value, list) else value:
            yield value, key
            if isinstance(value[key], list | dict):
                yield from places(value[key])

    fields = {"image": "i", "env": variables(A="1"), "resources": limits(2, cpu=1)}
    role = pods(command=["mpirun", "a"], **fields, **mounting("/d", claim_of("set")))
    whole = [
        job("MPIJob", {"Launcher": role, "Worker": role}, name="m", slotsPerWorker=2),
        job("PyTorchJob", {"Master": role}, nprocPerNode="2", elasticPolicy={"minReplicas": 1}),
        *volume_and_claim("set", flexVolume={"driver": "alicloud/oss", "options": OSS}),
    ]
    draw = random.Random(3)
    statuses = set()
    for _ in range(200):
        documents = json.loads(json.dumps(whole))
        holder, key = draw.choice(list(places(documents)))
        holder[key] = copy.deepcopy(draw.choice([None, "", "x", 0, -1, 1e30, [], {}, [{}], [None]]))
        texts = [json.dumps(document) for document in documents]
        result = workspace.run("sgang", "render", write(workspace, *texts), status=None)
        statuses.add(result.status)
        assert all(line.startswith("manifest.yaml:") for line in result.err.splitlines()), texts
    assert statuses == {0, 2}
