"""What a shell would have done with a job's text: sgang does the same, or refuses."""

import json
import pwd
import re

from harness.manifests import job, manifest, pods, translate, variables, write

TOKEN = {"secrets": {"TOKEN": {"env": "HUB"}}}
EXPORTED = {"HUB": "hidden-value", "OUT": "/out", "scratch": "/scratch"}


def verdicts(workspace, jobs, env=EXPORTED):
    """For each job the cause of its refusal, which must come with a line, or else ""."""
    files = [workspace.write_job(f"j{index}", **keys) for index, keys in enumerate(jobs)]
    said = workspace.run("sgang", "validate", *files, status=None, env=env).err
    assert "hidden-value" not in said
    causes = dict(re.findall(r"^(j\d+\.yaml):\d+:\d+: (?!warning)(.*)", said, re.M))
    return [causes.get(file, "") for file in files]


def check(workspace, *cases):
    got = verdicts(workspace, [keys for keys, _ in cases])
    wrong = [
        (keys, cause)
        for (keys, wanted), cause in zip(cases, got, strict=True)
        if (wanted not in cause if wanted else cause)
    ]
    assert not wrong


def rendered(workspace, **keys):
    file = workspace.write_job(**keys)
    return json.loads(workspace.run("sgang", "render", "--json", file, env=EXPORTED).out)["job"]


def test_variables_and_homes_mean_what_they_do_to_a_shell(workspace):
    root = pwd.getpwnam("root").pw_dir
    words = {
        "$OUT/run": "${OUT}/run",
        "--in=$scratch/$OWN.$SGANG_RANK": "--in=${scratch}/${OWN}.${SGANG_RANK}",
        "~/a": "${HOME}/a",
        "--out=~/a": "--out=${HOME}/a",
        "~root/a": f"{root}/a",
    }
    text = ["-c", "~key", "$5", "a$b", "$${OUT}", "${}$OUT/*", "*.absent", '{"$ref": 1}', "|"]
    first = rendered(
        workspace,
        command=["python", "t.py", *words, *text],
        env={"OWN": "/a:$OWN:~/b", "LD_LIBRARY_PATH": "$ORIGIN/lib"},
        workdir="/w/$OUT",
        checkpoint={"dir": "$OUT/saved"},
        volumes=["$OUT/a:/a", {"mount": "/b", "path": "/b/$scratch"}],
        secrets={"KEY": {"file": "/keys/$OUT"}},
        tensorboard={"logdir": "$OUT/events"},
    )
    assert first["command"] == ["python", "t.py", *words.values(), *text]
    assert first["env"] == {"OWN": "/a:${OWN:-}:${HOME}/b", "LD_LIBRARY_PATH": "$ORIGIN/lib"}
    assert [volume["path"] for volume in first["volumes"]] == ["${OUT}/a", "/b/${scratch}"]
    assert (first["workdir"], first["checkpoint"]["dir"]) == ("/w/${OUT}", "${OUT}/saved")
    assert first["secrets"] == {"KEY": {"file": "/keys/${OUT}"}}
    assert first["tensorboard"] == {"logdir": "${OUT}/events"}
    assert rendered(workspace, **first) == first
    for code in (
        ["sh", "-c", "echo $OUT ~/a"],
        ["perl", "-e", "print $OUT"],
        ["python", "-W", "ignore", "-X", "utf8", "-c", 'print("$HOME $UNSET")'],
        ["awk", "{print $NF}"],
    ):
        assert rendered(workspace, command=code)["command"] == code


def test_what_only_a_shell_could_expand_is_refused(workspace):
    (workspace.path / "a.csv").touch()
    check(
        workspace,
        ({"command": ["t", "$UNSET/run"]}, "$UNSET is not set"),
        ({"command": ["t", "$unset/run"]}, "$unset is not set"),
        ({"command": ["t", "runs/$unset-v2"]}, "$unset is not set"),
        ({"command": ["t", "--out=run-$(whoami)"]}, "no shell runs"),
        ({"command": ["t", "$LATER/run"], "setup": ". env.sh"}, ""),
        ({"command": ["t", "Price in $USD"], "setup": ". env.sh"}, "$USD is not set"),
        ({"command": ["t", "Price in $USD"], "setup": "export USD=1"}, ""),
        *(
            ({"command": ["t", "a", item]}, "one line")
            for item in (">log", "2>/dev/null", "&", ";")
        ),
        ({"command": ["t", "--sep", ";", ">=2", ">0.5", "<eos>"]}, ""),
        ({"command": ["nice", "find", "-exec", "t", "{}", ";"]}, ""),
        ({"command": ["t", "*.csv"]}, "not the files that it matches"),
        ({"command": ["t", "run-$(date +%s)"]}, "no shell runs"),
        ({"command": ["t", "run-$(git rev-parse HEAD)"]}, "no shell runs"),
        ({"command": ["t", "--batch=$((4 * 8))"]}, "no shell runs"),
        ({"command": "t", "env": {"TAG": "$(cat tag.txt)"}}, "no shell runs"),
        ({"command": ["t", "`pwd`/a"]}, "no shell runs"),
        ({"command": ["t", "|", "tee", "log"]}, "write the command as one line"),
        ({"command": ["t", "--separator", "|", "--fast"]}, ""),
        ({"command": ["t", "${A:-$HOME/a}"]}, "nothing expands in the default"),
        ({"command": "t", "roles": {"a": {"env": {"A": "$(pwd)"}}}}, "no shell runs"),
        ({"command": "t", "checkpoint": {"dir": "runs/*"}}, "a path names one place"),
        ({"command": "t", "workdir": "~no-such-user/a"}, "there is no user"),
        ({"train": {"data": "sets/$UNSET"}}, "$UNSET is not set"),
        ({"command": "t", "volumes": ["s3://runs/${USER}:/runs"]}, "neither variables nor ~"),
    )


def test_slurms_paths_expand_at_submission(workspace):
    job = workspace.write_job(
        command="t",
        env={"LOGS": "${BASE}/logs"},
        slurm={
            "output": "$LOGS/%x-${SLURM_JOB_ID}.out",
            "error": "${UNSET:-%u}/${SGANG_JOB_NAME}",
            "nodefile": "~/nodes",
            "exclude": "n[1-2]",
        },
        roles={"worker": {"slurm": {"nodelist": "lists/${LIST}"}}},
        srun={"output": "~/%t"},
    )
    env = {"BASE": "/100%", "LIST": "a%", "SLURM_JOB_ID": "7"}
    got = json.loads(workspace.run("sgang", "render", "--json", job, env=env).out)["job"]
    assert got["slurm"] == {
        "output": "/100%%/logs/%x-%j.out",
        "error": f"{workspace.path}/%u/job",
        "nodefile": f"{workspace.path}/nodes",
        "exclude": "n[1-2]",
    }
    assert got["roles"]["worker"]["slurm"] == {"nodelist": f"{workspace.path}/lists/a%"}
    assert got["srun"] == {"output": "${HOME}/%t"}


def test_slurms_paths_need_a_variable_that_is_set_and_no_secret(workspace):
    secret = {"secrets": {"KEY": {"env": "HOME"}}, "env": {"MADE": "a${KEY}"}}
    cases = [
        ({"slurm": {"output": "${UNSET}/a"}, "setup": "true"}, "slurm.output: UNSET is not set"),
        ({"srun": {"task-prolog": "${UNSET}/a"}}, "srun.task-prolog: UNSET is not set"),
        ({"srun": {"output": "${UNSET}/a"}, "setup": "true"}, ""),
        ({"srun": {"output": "${SGANG_CHECKPOINT_DIR}/${SLURM_JOB_ID}"}}, ""),
        ({"srun": {"output": "${SLURM_PROCID}.out"}}, "differs between the ranks"),
        ({"srun": {"output": "${HF_TOKEN}"}}, "the secret HF_TOKEN"),
        ({"slurm": {"output": "${MADE}"}, **secret}, "the secret MADE"),
        ({"slurm": {"error": "${HOME}"}, **secret}, "the secret HOME"),
        ({"srun": {"error": "${A}"}, "setup": "export A=$HF_TOKEN"}, "the secret A"),
    ]
    check(workspace, *(({"command": "t", **keys}, cause) for keys, cause in cases))


def test_a_manifest_and_a_folder_keep_their_text(workspace):
    text = ["$HOME/a", "~/b", "$(ABSENT)", "*.yaml"]
    worker = pods(command=["t", *text], env=variables(A="$PATH"))
    got, _, _ = translate(workspace, write(workspace, job("TFJob", {"Worker": worker})))
    assert got["command"][1:] == ["${}" + word for word in text]

    folder = workspace.path / "100%j $RUN ${RUN} *"
    folder.mkdir()
    (folder / "job.yaml").write_text("{name: a, command: t, slurm: {output: out}, volumes: [.:/a]}")
    first = json.loads(workspace.run("sgang", "render", "--json", folder / "job.yaml").out)
    assert f'--output="{workspace.path}/100%%j $RUN ${{RUN}} */out"' in first["script"]


def test_a_pods_name_and_a_workers_command_are_not_misread(workspace):
    def said(kind, roles):
        file = write(workspace, job(kind, roles))
        return workspace.run("sgang", "validate", file, status=None).err

    for line in ("[ $HOSTNAME = job-master-0 ] && t", "until nslookup job-master-0; do :; done"):
        master = pods(command=["bash", "-c", line])
        assert "no host is called" in said("PyTorchJob", {"Master": master})
    peers = pods(command=["t"], env=variables(PEERS="job-master-0,job-worker-0"))
    assert "job-worker-0 is no host's" in said("PyTorchJob", {"Master": peers, "Worker": peers})
    head = pods(command=["t"], env=variables(HEAD_NODE="job-master-0"))
    got, _, _ = translate(workspace, write(workspace, job("PyTorchJob", {"Master": head})))
    assert got["env"]["HEAD_NODE"] == "${MASTER_ADDR}"

    for line, refused in {
        "/prepare.sh --then /usr/sbin/sshd": True,
        "pip install asyncssh && sshd -D": True,
        "apt-get install -y openssh-server && mkdir -p /run/sshd && /usr/sbin/sshd -D": False,
    }.items():
        roles = {
            "Launcher": pods(command=["mpirun", "t"]),
            "Worker": pods(command=["sh", "-c", line]),
        }
        assert ("would not run" in said("MPIJob", roles)) == refused
    launcher = pods(image="a", command=["bash", "-c", "source /env.sh; mpirun t"])
    assert "the same image" in said("MPIJob", {"Launcher": launcher, "Worker": pods(image="b")})


def test_a_secret_reaches_no_command_line(workspace):
    shown = "would show in the process list"
    refused = [
        {"command": ["t", "--token=${TOKEN}"]},
        {"command": ["t", "$TOKEN"]},
        {"command": ["t"], "args": ["${HUB}"]},
        {"command": ["t", "${HEADER}"], "env": {"HEADER": "Bearer ${TOKEN}"}},
        {"command": ["sh", "-c", "echo ${TOKEN} | t"]},
        {"command": ["sh", "-c", "t $TOKEN"]},
        {"command": 't --token "$TOKEN"'},
        {"command": 'A="a:$TOKEN"; B=$(curl -u "$A" url)'},
        {"command": "env A=$TOKEN t"},
        {"command": ["t", "--token", "${HF_TOKEN}"]},
        {"command": "t", "setup": "wandb login $WANDB_API_KEY"},
        {"command": "t $(printenv TOKEN)"},
        {"command": 'g() { t "$@"; }; f() { g a $1; }; f $TOKEN'},
        {"command": "echo $TOKEN | tr a b | xargs t"},
        {"command": "set -- $TOKEN; t $1"},
        {"command": "for a in $TOKEN; do t $a; done"},
        {"command": 'read a <<<"$TOKEN"; t $a'},
        {"command": "printenv TOKEN | while read a; do t $a; done"},
        {"command": 'printf -v a "Bearer %s" "$TOKEN"; t "$a"'},
        {"command": "F=key; t $(tr -d a <$F)", "secrets": {"KEY": {"file": "key"}}},
        {"command": "t $(cat /s/a)", "volumes": [{"mount": "/s", "files": {"a": {"env": "HUB"}}}]},
        {"command": "mpirun -np 2 -x A=$TOKEN t"},
        {"command": "bash -c 't $TOKEN'"},
        {"command": "t $A", "setup": "export A=$TOKEN"},
        {"command": "t", "teardown": "upload ${TOKEN:-none}"},
        {"command": "t", "image": {"uri": "i", "args": ["--env=A=${TOKEN}"]}},
        {"command": "t $(cat ~/key)", "secrets": {"KEY": {"file": "~/key"}}},
        {"command": ["t", "https://me:hidden-value@example.org/a"]},
        {"command": "HF_TOKEN=hidden-value t"},
        {"command": 'export WANDB_API_KEY="hidden-value"; t'},
        {"command": ["env", "TOKEN=hidden-value", "t"]},
        {"command": "mpirun -np 2 -x HF_TOKEN=hidden-value t"},
        {"command": "t", "setup": "env HF_TOKEN=hidden-value login"},
    ]
    allowed = [
        {"command": "OPENAI_API_KEY=EMPTY HF_TOKEN= PAD_TOKEN=pad t", "setup": "HF_TOKEN=abc"},
        {"command": 'A=$TOKEN t; export B="$TOKEN"; [ -n "$TOKEN" ] && echo "$TOKEN" | t'},
        {"command": "t '$TOKEN' ${#TOKEN} ${TOKEN:+--login} $TOKENS <<<$TOKEN"},
        {"command": 'f() { echo "$2" | t $1; }; f a $TOKEN; t $2; echo $TOKEN | wc -c | xargs t'},
        {"command": ["sh", "-c", "printf %s $TOKEN | t"]},
        {"command": "t $PAD_TOKEN $MAX_TOKENS $SORT_KEY $API_KEY_FILE"},
        {"command": "mpirun -np 2 -x TOKEN t https://example.org:80/a@b"},
    ]
    check(
        workspace,
        *(({**TOKEN, **keys}, shown) for keys in refused),
        *(({**TOKEN, **keys}, "") for keys in allowed),
    )
    code = rendered(workspace, command="t", code="https://me:${HUB}@example.org/a.git")["code"]
    assert (code["git"], code["password"]) == ("https://example.org/a.git", {"env": "HUB"})
    image = rendered(workspace, command="t", image="me:hidden-value@example.org/a:1")["image"]
    assert image["uri"] == "docker://example.org/a:1"

    env = variables(TOKEN={"secretKeyRef": {"name": "hub", "key": "token"}})
    tfjob = job("TFJob", {"Worker": pods(command=["t", "$(TOKEN)"], env=env)})
    file = write(workspace, tfjob, manifest("Secret", "hub", stringData={"token": "hidden-value"}))
    said = workspace.run("sgang", "validate", file, status=2).err
    assert re.match(rf"manifest.yaml:\d+:\d+: .* TOKEN {shown}", said)


def test_a_secrets_value_is_known_where_a_shell_has_put_it_in_the_command(workspace):
    (workspace.path / "key").write_text("hidden-value-2\n")
    (workspace.path / "client1.json").touch()
    secrets = {"secrets": {"TOKEN": {"env": "HUB"}, "KEY": {"file": "key"}}}
    env = {"HUB": "hidden-value-1", "HF_TOKEN": "hidden-value-X", "A_SECRET": "hidden-value-1+"}
    plain = ["postgres", "ab12", "12345678", "not-needed", "client1.json", "/in/image/1.json"]
    env |= {f"DB{index}_PASSWORD": value for index, value in enumerate(plain)}
    env |= {
        "B_SECRET": "/HiddenValue/5+Qw",
        "C_PASSWORD": "hidden-value-of-words",
        "ME": "jdoe1234",
    }
    secrets["secrets"] |= {"DB_PWD": {"value": "hidden-value-6"}, "DB_USERNAME": {"env": "ME"}}
    refused = [
        ({"command": ["t", env["B_SECRET"]]}, "B_SECRET"),
        ({"command": ["t", env["C_PASSWORD"]]}, "C_PASSWORD"),
        ({"command": ["t", "hidden-value-6"]}, "DB_PWD"),
        ({"command": ["t", "--token", "hidden-value-1"]}, "TOKEN"),
        ({"command": ["t"], "args": ["--set=a=1,key=hidden-value-2,b=2"]}, "KEY"),
        ({"command": "t -H 'Authorization: Bearer hidden-value-X'; true"}, "HF_TOKEN"),
        ({"command": "t", "setup": "git clone https://hidden-value-1@example.org/a"}, "TOKEN"),
        ({"command": "t", "srun": {"export": "ALL,A=hidden-value-X"}}, "HF_TOKEN"),
    ]
    allowed = {"command": ["t", *plain, "hidden-value-3", "/scratch/jdoe1234/data"]}
    jobs = [secrets | keys for keys, _ in refused] + [secrets | allowed]
    *causes, last = verdicts(workspace, jobs, env)
    assert [re.findall(r"the value of (\w+) would show", cause) for cause in causes] == [
        [name] for _, name in refused
    ]
    assert not last

    secret = manifest("Secret", "s3", stringData={"REGION": "us-east-1", "AUTH": "hidden-value-4"})
    for word, status in (("us-east-1", 0), ("hidden-value-4", 2)):
        worker = pods(command=["t", word], envFrom=[{"secretRef": {"name": "s3"}}])
        file = write(workspace, job("TFJob", {"Worker": worker}), secret)
        assert "hidden-value" not in workspace.run("sgang", "validate", file, status=status).err


def test_what_linux_could_not_pass_to_a_program_is_refused(workspace):
    half = "x" * 70_000
    (workspace.path / "key").write_text(half * 2)
    check(
        workspace,
        ({"command": "t", "env": {"A": half * 2}}, "env.A comes to 137 KiB"),
        ({"command": "t", "env": {"A": half, "B": "${A}${A}"}}, "env.B comes to"),
        ({"command": ["t", half * 2]}, "command comes to"),
        ({"command": "t", "node_setup": half * 2}, "node_setup comes to"),
        ({"command": "t", "secrets": {"KEY": {"file": "key"}}}, "secrets.KEY comes to"),
        ({"command": ["sh", "-c", half * 2]}, ""),
        ({"command": half * 2, "setup": half, "env": {"A": half[:40_000]}}, ""),
    )
